"""Converts MXNet models to PyTorch. It is the only package that knows both frameworks."""
