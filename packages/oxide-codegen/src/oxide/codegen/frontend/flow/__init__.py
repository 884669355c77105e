"""Run-time control flow: what becomes of the variables where paths part and meet."""
