"""The same matching and losses in plain torch."""
