"""Losses for the overlap of boxes."""
