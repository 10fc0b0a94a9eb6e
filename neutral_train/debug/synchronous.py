"""Makes errors surface in the call that causes them."""

import logging

from neutral_train.backend.registry import frameworks

_log = logging.getLogger("neutral_train")


def synchronous_mode() -> bool:
    """Make CUDA and MXNet raise an error in the call that causes it, not at some later read.

    It sets CUDA_LAUNCH_BLOCKING and MXNet's naive engine, so call it first in a script.

    Returns:
        False, after a warning, if it is too late for either framework. Else True.
    """
    reasons = list(filter(None, [each.make_synchronous() for each in frameworks().values()]))
    for reason in reasons:
        _log.warning(
            "It is too late for synchronous mode: %s Call nt.debug.synchronous_mode() first in "
            "your script, or use `neutral-train run --sync script.py`.",
            reason,
        )
    return not reasons
