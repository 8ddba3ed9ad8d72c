"""The incomplete gamma functions, and the censored gamma loss that is built on them."""
