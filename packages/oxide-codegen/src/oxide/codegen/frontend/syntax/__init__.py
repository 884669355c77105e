"""What each node of Python's syntax does."""
