"""Hinge losses for several classes."""
