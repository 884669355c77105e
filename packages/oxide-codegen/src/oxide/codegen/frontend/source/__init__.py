"""From a running function to its syntax tree, and the facts that follow from that alone."""
