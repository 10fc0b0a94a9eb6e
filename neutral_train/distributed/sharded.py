"""Each rank holds a part of the model, which the user has sharded.

The framework gathers weights and reduces gradients in the middle of each pass, where a rank cannot
hear of another's failure. So the ranks also meet before each forward and backward pass.
"""

import math
from collections.abc import Sequence

from neutral_train.backend.contracts import Reading
from neutral_train.distributed.data_parallel import DataParallel
from neutral_train.errors import UsageError


class Sharded(DataParallel):
    is_sharded = True

    def combine(self, readings: Sequence[Reading]) -> Reading:
        if len({each.reached for each in readings}) > 1:
            raise UsageError(
                "The ranks' batches have reached different parameters, whose gradients FSDP has "
                "mixed up. Call model.set_reduce_scatter_unused_params(True), or use them all."
            )
        gradients = dict.fromkeys(name for each in readings for name in each.bad_gradients)
        watched = dict.fromkeys(name for each in readings for name in each.bad_watched)
        return Reading([], math.hypot(*(each.norm for each in readings)), [*gradients], [*watched])
