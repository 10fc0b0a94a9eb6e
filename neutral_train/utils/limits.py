"""How large an input may be. Each is above what users bring, and below what would exhaust a host.

docs/cli.md lists them.
"""

MOST_PIXELS = 128_000_000  # Of a stored image.
LONGEST_INPUT_SIDE = 4096
MOST_UNPACKED_BYTES = 2**30  # Of an IDX file.
MOST_CLASSES = 100_000
MOST_DETECTED_CLASSES = 5000  # Each has a map of its own.
MOST_CONFIG_BYTES = 2**20
DEEPEST_CONFIG = 50
MOST_CONFIG_VALUES = 100_000  # With each alias written out.
