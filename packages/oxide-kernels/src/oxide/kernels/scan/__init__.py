"""Running sums of a whole array, or along one of its axes."""
