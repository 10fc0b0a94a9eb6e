"""Code that is copied into the models that need it. Each piece uses PyTorch alone."""
