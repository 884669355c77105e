"""The kernel behind `ok.random`."""
