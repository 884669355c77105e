"""Exchanging arrays with other libraries, none of which is ever imported here."""
