"""Elementary functions that give the same bits on every processor, and with every version of every library.

IEEE 754 fixes the result of `+ - * /`, `sqrt` and conversions. It leaves `pow`, `exp`, `log`, `cos` and `sin` to libm,
SLEEF or MKL, whose last bit depends on the version and on the processor. Python's `math` and `**` call libm too. So
whatever reaches an answer uses these functions instead. `math.sqrt` is exact, and needs no replacement.

`exp`, `log` and `power` compute 40 digits with `decimal`, which uses only integers, and round to the nearest float64.
They take 20 to 200 microseconds, so they suit constants and short arrays. `cos_sin` suits large tables.
"""

import decimal
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Float32s = NDArray[np.float32]
_Float64s = NDArray[np.float64]

# With no traps, an overflow gives infinity and an invalid operation gives NaN, as they do in floating point.
_CONTEXT = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, Emin=-999, Emax=999, clamp=0, traps=[])


def exp(x: float) -> float:
    return float(_CONTEXT.exp(Decimal.from_float(x)))


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal.from_float(x)))


@lru_cache(maxsize=1024)
def power(base: float, exponent: float) -> float:
    return float(_CONTEXT.power(Decimal.from_float(base), Decimal.from_float(exponent)))


def rsqrt(x: float) -> float:
    """Returns `x ** -0.5`. It rounds once, where `1 / math.sqrt(x)` rounds twice."""
    return power(x, -0.5)


LN2 = log(2)


def exp_float32(x: ArrayLike) -> Float32s:
    return _map_to_float32(exp, x)


def power_float32(base: float, exponents: ArrayLike) -> Float32s:
    return _map_to_float32(lambda exponent: power(base, exponent), exponents)


def _map_to_float32(function: Callable[[float], float], x: ArrayLike) -> Float32s:
    values = np.asarray(x, np.float64)
    with np.errstate(over="ignore"):  # a result beyond float32 becomes infinity
        return np.array(list(map(function, values.ravel().tolist())), np.float32).reshape(values.shape)


MAX_ANGLE = 2**30
"""The largest magnitude that `cos_sin` takes."""

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755")
# The first two parts have 23 bits each, so their products with an integer below `MAX_ANGLE` are exact.
_HALF_PI_HIGH = Fraction(math.floor(_HALF_PI * 2**22), 2**22)
_HALF_PI_MIDDLE = Fraction(math.floor((_HALF_PI - _HALF_PI_HIGH) * 2**45), 2**45)
_HALF_PI_PARTS = tuple(map(float, (_HALF_PI_HIGH, _HALF_PI_MIDDLE, _HALF_PI - _HALF_PI_HIGH - _HALF_PI_MIDDLE)))
_COS_TAYLOR = tuple((-1) ** n / math.factorial(2 * n) for n in range(8, -1, -1))
_SIN_TAYLOR = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7, -1, -1))
_QUARTER_TURN_COS, _QUARTER_TURN_SIN = np.array([1.0, 0.0, -1.0, 0.0]), np.array([0.0, 1.0, 0.0, -1.0])
_CHUNK_SIZE = 8192  # the temporary arrays then stay in the processor's cache


def cos_sin(angles: ArrayLike) -> tuple[Float32s, Float32s]:
    """Returns the cosines and the sines. They are computed in float64, and rounded once to float32."""
    values = np.asarray(angles)
    flat = values.ravel()
    cos, sin = np.empty(len(flat), np.float32), np.empty(len(flat), np.float32)
    for start in range(0, len(flat), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        cos[chunk], sin[chunk] = _cos_sin_float64(flat[chunk].astype(np.float64))
    return cos.reshape(values.shape), sin.reshape(values.shape)


def _cos_sin_float64(angles: _Float64s) -> tuple[_Float64s, _Float64s]:
    """Subtracts the nearest multiple of pi / 2 (Cody and Waite's reduction), and sums Taylor series of the rest."""
    if not (largest := np.abs(angles).max()) <= MAX_ANGLE:
        raise ValueError(f"An angle of {largest:g} radians is beyond the limit of {MAX_ANGLE}.")
    quarter_turns = np.rint(angles * float(1 / _HALF_PI))
    remainder = angles
    for part in _HALF_PI_PARTS:
        remainder = remainder - quarter_turns * part
    square = remainder * remainder
    cos, sin = _horner(_COS_TAYLOR, square), _horner(_SIN_TAYLOR, square) * remainder
    quadrant = quarter_turns.astype(np.int64) & 3
    turn_cos, turn_sin = _QUARTER_TURN_COS.take(quadrant), _QUARTER_TURN_SIN.take(quadrant)
    return cos * turn_cos - sin * turn_sin, sin * turn_cos + cos * turn_sin


def _horner(coefficients: tuple[float, ...], x: _Float64s) -> _Float64s:
    """Evaluates a polynomial, given from its highest power down. NumPy rounds each product and each sum."""
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total *= x
        total += coefficient
    return total
