"""The inside of a training step. Nothing here is public."""
