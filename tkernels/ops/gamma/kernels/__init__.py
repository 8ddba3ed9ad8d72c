"""Device code. `entry` holds the kernels, and docs/gamma.md the formulas."""
