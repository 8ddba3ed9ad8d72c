"""Everything that needs a GPU, in stages of under 8 minutes. docs/internals/gpu-visit.md says how to run them."""
