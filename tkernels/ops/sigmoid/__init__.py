"""Binary cross entropy and the focal loss."""
