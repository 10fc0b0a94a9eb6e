"""Builds PyTorch modules from MXNet graphs."""
