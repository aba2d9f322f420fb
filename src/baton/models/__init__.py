"""Model folders, and the forward pass."""
