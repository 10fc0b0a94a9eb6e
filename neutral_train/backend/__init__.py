"""The seam between the core and a framework: see `contracts` and `registry`."""
