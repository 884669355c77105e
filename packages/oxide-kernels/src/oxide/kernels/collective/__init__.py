"""What the families share, from one thread's loads up to a whole device's reduction."""
