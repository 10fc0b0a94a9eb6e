"""neutral_train's MXNet/Gluon backend.

After importing this package, plain `import mxnet` and `import gluoncv` work on today's Python.
It imports neither of them itself.
"""

from neutral_train_mxnet import compat
from neutral_train_mxnet_entry import framework

__all__ = ["framework"]

compat.install()
