"""neutral_train's MXNet/Gluon backend.

After importing this package, plain `import mxnet` and `import gluoncv` work on today's Python.
It imports neither of them itself.
"""

from neutral_train_mxnet import _compat
from neutral_train_mxnet._framework import MXNetFramework as _MXNetFramework

__all__ = ["framework"]

_compat.install()
framework = _MXNetFramework()
