"""The record in each checkpoint that tells one experiment from another."""
