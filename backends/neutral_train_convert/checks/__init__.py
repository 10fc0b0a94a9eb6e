"""Verifies a conversion against MXNet, and records the result for its test."""
