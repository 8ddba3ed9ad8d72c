"""The executor for CPU tensors. It is loaded at the first such launch."""
