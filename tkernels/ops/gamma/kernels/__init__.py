"""Device code. `entry` holds the kernels, and docs/internals/gamma.md the formulas."""
