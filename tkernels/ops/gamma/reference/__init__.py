"""The same method in plain torch. The names are those of `kernels`, where the formulas are stated."""
