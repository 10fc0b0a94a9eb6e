"""Image classification from a config."""
