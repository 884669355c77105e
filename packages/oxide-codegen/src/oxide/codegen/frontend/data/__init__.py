"""What Python's protocols mean for each kind of value: attributes, items, operators, iteration."""
