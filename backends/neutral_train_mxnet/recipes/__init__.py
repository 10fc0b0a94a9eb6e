"""Gluon halves of the built-in tasks."""
