"""The CPU back end: Oxide's IR to native code that runs a grid with a GPU's semantics."""
