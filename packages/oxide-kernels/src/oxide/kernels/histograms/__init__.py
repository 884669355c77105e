"""`histogram` and `bincount`, on one counting kernel."""
