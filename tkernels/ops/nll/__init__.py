"""Negative log-likelihood."""
