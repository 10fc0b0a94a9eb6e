"""Equivalents of the operators of `mx.np` whose backward pass is not their derivative."""

from neutral_train_mxnet.numpy_mode import as_numpy
from neutral_train_mxnet.substitution.call import Call, Rule, Value


def _where(call: Call) -> Value:
    """With a number as one choice, the array gets its gradient where it was not chosen."""
    np, (condition, array) = call.F.np, as_numpy(list(call.inputs))
    choices = array, np.full_like(array, float(call.settings["scalar"]))
    return np.where(condition, *choices[:: -1 if "lscalar" in call.operator else 1])


def _spread(call: Call) -> Value | None:
    """`var` and `std` pass no gradient at all."""
    if not (call.dtype() or "float").startswith("float"):
        return None
    np, x, dtype = call.F.np, as_numpy(call.inputs[0]), call.settings.get("dtype", "None")
    x = x if dtype == "None" else x.astype(dtype)
    axis = None if call.settings.get("axis", "None") == "None" else call.integers("axis")
    squares = np.square(x - x.mean(axis=axis, keepdims=True))
    total, count = (
        each.sum(axis=axis, keepdims=call.flag("keepdims")) for each in (squares, np.ones_like(x))
    )
    variance = total / (count - int(call.settings.get("ddof", 0)))
    if call.operator == "_npi_var":
        return variance
    is_flat = variance == 0  # The root has no slope there, and PyTorch takes 0.
    return np.where(is_flat, variance, np.sqrt(np.where(is_flat, variance + 1, variance)))


RULES: dict[str, Rule] = {
    "_npi_std": _spread,
    "_npi_var": _spread,
    "_npi_where_lscalar": _where,
    "_npi_where_rscalar": _where,
}
