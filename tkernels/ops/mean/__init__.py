"""Mean, of a whole tensor or over some of its axes."""
