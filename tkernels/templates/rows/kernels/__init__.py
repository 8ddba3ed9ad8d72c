"""The kernels that take rows through a loss, and their tilings."""
