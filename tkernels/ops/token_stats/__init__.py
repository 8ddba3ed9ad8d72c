"""Log-probabilities, entropy and other statistics of each token, from one pass over its logits."""
