"""The cross entropies, with a slice of the classes on each rank."""
