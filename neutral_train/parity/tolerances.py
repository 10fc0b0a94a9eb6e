"""How large an error each stage of a comparison allows."""

from typing import NamedTuple

from neutral_train.parity.reference import Reference

_NOISE_MARGIN = 30


class Tolerances(NamedTuple):
    layer_output: float  # Given the same input.
    layer_input: float
    output: float
    gradient: float
    update: float


# MXNet's operators take their settings in float32, so float64 twins still differ by 1e-7.
TOLERANCES = {
    "float64": Tolerances(1e-6, 1e-6, 1e-5, 1e-5, 1e-3),
    "float32": Tolerances(1e-4, 1e-4, 1e-3, 5e-2, 1e-1),
}


def tolerances_for(reference: Reference, float_type_of_b: str) -> Tolerances:
    is_narrow = "float32" in (reference.float_type, float_type_of_b)
    base, last = TOLERANCES["float32" if is_narrow else "float64"], reference.passes[-1]
    # MXNet resizes by coordinates in float32, whose rounding grows with the image.
    arrays = [*last.outputs, *(call.input for call in last.calls if call.input is not None)]
    longest_side = max((max(each.shape[2:]) for each in arrays if each.ndim == 4), default=0)
    return Tolerances(base.layer_output, *(max(each, 2e-7 * longest_side) for each in base[1:]))


def above_noise(tolerance: float, noise_floor: float) -> float:
    """Widen a tolerance that rounding alone could exceed."""
    return max(tolerance, _NOISE_MARGIN * noise_floor)
