"""`map`: a function of the user's on each element."""
