"""Device code. A *problem* is one image in one layer."""
