"""The kernels that pass rows with a loss, and their tilings."""
