"""Device functions that several op families use."""
