"""What the library knows of MXNet before it is asked for: the backend's entry point, and its files.

Every run loads this package. It stands apart from `neutral_train_mxnet`, whose import patches the
process.
"""

from neutral_train_mxnet_entry.entry_point import MXNetFramework

framework = MXNetFramework()
