"""The kernels that sweep rows with a formula, and their tilings."""
