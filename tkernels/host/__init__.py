"""What the ops share on the host. Nothing here needs Triton."""
