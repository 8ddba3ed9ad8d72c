"""Kernels without a GPU: interpret, meter and compile them. Every use of Triton's private names is here."""
