"""Running sums, products and any other associative operator, in one pass and in a fixed order."""
