"""Matching, box regression, the two classification losses, and mining, each over a whole ragged batch."""
