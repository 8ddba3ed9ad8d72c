"""Anchor matching and the losses of SSD and RetinaNet."""
