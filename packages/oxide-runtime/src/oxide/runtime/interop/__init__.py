"""Exchanging arrays with other libraries. They are found in `sys.modules`, and never imported."""
