"""PyTorch halves of the built-in tasks."""
