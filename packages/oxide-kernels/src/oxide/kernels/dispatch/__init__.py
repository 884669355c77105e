"""What all families share on the host: the call frame, plans, the plan cache and dtype rules."""
