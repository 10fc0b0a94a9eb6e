"""Writes a translated graph as Python source, with the blocks and names of the original."""
