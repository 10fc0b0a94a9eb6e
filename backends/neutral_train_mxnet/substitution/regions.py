"""ROIAlign as MXNet documents it, and as its GPU kernel computes it."""

from neutral_train_mxnet.substitution.call import Call, Rule, Value


def _roi_align(call: Call) -> Value | None:
    """A region with a negative image number gives zeros. Feature pyramids rely on that.

    The CPU kernel leaves its output unwritten, and zeroes a value of another region's instead.
    """
    if not call.on_cpu:
        return None
    F, (x, rois) = call.F, call.inputs
    is_real = F.reshape(F.slice_axis(rois, 1, 0, 1), (-1,)) > -1
    zeros = F.zeros_like(rois)
    one_pixel = F.concat(F.slice_axis(zeros, 1, 0, 3), F.slice_axis(zeros, 1, 3, 5) + 1, dim=1)
    pooled = F.contrib.ROIAlign(x, F.BlockGrad(F.where(is_real, rois, one_pixel)), **call.settings)
    return F.where(is_real, pooled, F.zeros_like(pooled))


RULES: dict[str, Rule] = {"_contrib_ROIAlign": _roi_align}
