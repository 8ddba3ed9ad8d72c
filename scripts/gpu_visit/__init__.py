"""Everything that needs a GPU, in stages of under 8 minutes. docs/tuning.md says how to run them."""
