"""Everything that needs a GPU, in three stages of under 8 minutes. docs/tuning.md says how to run them."""
