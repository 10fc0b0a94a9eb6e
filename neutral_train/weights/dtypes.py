"""The element types of weight files, by PyTorch's names. Those that NumPy lacks are widened."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class UnreadableArray(Exception):
    """A sound array that cannot be read. The message goes on from its name, and gives the fix."""


# The bits of the mantissa, the bias of the exponent, and the codes that stand for NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
}
_STORED_AS = {
    **{name: name for name in ("bool", "float16", "float32", "float64", "complex64", "complex128")},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys([*_FLOAT8, "float8_e5m2", "float8_e8m0fnu"], "uint8"),
    "bfloat16": "uint16",
    "complex32": "2float16",
}


def stored_as(dtype: str, is_big_endian: bool = False) -> np.dtype[Any]:
    """The NumPy type that holds the bits of one element."""
    if dtype not in _STORED_AS:
        raise UnreadableArray(f"has the type {dtype}, which is not supported. Save it as float32.")
    return np.dtype(_STORED_AS[dtype]).newbyteorder(">" if is_big_endian else "<")


def decode(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Give the exact values of an array that was read as `stored_as(dtype)`."""
    bits = bits.astype(bits.dtype.newbyteorder("="), copy=False)
    if dtype == "bfloat16":
        return _as_upper_half(bits, np.uint32).view(np.float32)
    if dtype == "float8_e5m2":
        return _as_upper_half(bits, np.uint16).view(np.float16)
    if dtype == "complex32":
        return bits.astype(np.float32, order="C").view(np.complex64)[..., 0]
    if dtype.startswith("float8"):
        return np.asarray(_float8_values(dtype)[bits])
    return bits


def _as_upper_half(bits: NDArray[Any], wider: type[np.unsignedinteger[Any]]) -> NDArray[Any]:
    wide = bits.astype(wider)
    wide <<= wider(8 * bits.itemsize)
    return wide


def _float8_values(dtype: str) -> NDArray[np.float32]:
    """The value of each of the 256 codes."""
    codes = np.arange(256)
    if dtype == "float8_e8m0fnu":  # An exponent alone.
        return np.where(codes == 0xFF, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    width, bias, nans = _FLOAT8[dtype]
    exponent, mantissa = np.divmod(codes % 128, 2**width)
    values = ((exponent > 0) + mantissa / 2**width) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[128:] *= -1
    values[nans] = np.nan
    return np.asarray(values, np.float32)
