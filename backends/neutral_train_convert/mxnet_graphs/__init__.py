"""MXNet's part in a conversion: tracing a block, and running a graph to verify against.

Only this package and `verification` import MXNet.
"""

import neutral_train_mxnet  # noqa: F401  # Lets MXNet import.
