"""Allocation, launches, and the wiring of the gradients."""
