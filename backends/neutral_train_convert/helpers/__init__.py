"""Code that is copied into converted models and their tests. It uses PyTorch alone."""
