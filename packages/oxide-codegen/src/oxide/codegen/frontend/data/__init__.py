"""Python's data model for each kind of value: attributes, subscripts, operators and iteration."""
