"""The one seam between an op and its kernels: plan a launch, then hand it to an executor."""
