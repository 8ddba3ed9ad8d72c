"""The formula, its tiles, the kernels that sweep them, and their schedules."""
