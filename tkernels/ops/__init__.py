"""One folder per op family, and what the families share. docs/internals/adding-an-op.md walks through a folder."""
