"""The portable elementary functions give the nearest float to the true value, which mpmath computes."""

import decimal
import math

import mpmath
import numpy as np
import pytest

from steadylm.system import portable_math

RANDOM = np.random.default_rng(0)
POSITIVE = [*np.ldexp(RANDOM.uniform(1, 2, 200), RANDOM.integers(-30, 30, 200)).tolist(), *range(1, 300)]


def nearest(function, *arguments, bits=53):
    with mpmath.workprec(200):
        exact = function(*map(mpmath.mpf, arguments))
    with mpmath.workprec(bits):
        return float(+exact)


def test_scalar_functions_are_correctly_rounded():
    for x in POSITIVE:
        assert portable_math.log(x) == nearest(mpmath.log, x)
        assert portable_math.rsqrt(x) == nearest(lambda value: 1 / mpmath.sqrt(value), x)
        for exponent in (-1.3, 0, 0.6, 1, 2):
            assert portable_math.power(x, exponent) == nearest(mpmath.power, x, exponent)
    for x in np.linspace(-700, 700, 301).tolist():
        assert portable_math.exp(x) == nearest(mpmath.exp, x)


def test_results_out_of_range_are_those_of_floating_point():
    assert portable_math.exp(1e30) == portable_math.power(10, 400) == portable_math.exp_float32(100) == math.inf
    assert portable_math.exp(-math.inf) == portable_math.exp(-1e30) == portable_math.power(10, -400) == 0
    assert portable_math.log(0) == -math.inf
    assert all(map(math.isnan, (portable_math.log(-1), portable_math.exp(math.nan), portable_math.power(-2, 0.5))))


def test_the_callers_decimal_context_has_no_effect():
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_UP, traps=[decimal.FloatOperation, decimal.Inexact]):
        assert portable_math.log(1.5) == nearest(mpmath.log, 1.5)


def test_array_functions_are_correctly_rounded_to_float32():
    x = (np.arange(128, dtype=np.float32) / np.float32(128)).reshape(2, 64)
    for base in (1e4, 5e5, 1e6):
        expected = [[nearest(mpmath.power, base, each, bits=24) for each in row] for row in x.tolist()]
        assert portable_math.power_float32(base, x).tolist() == expected
    expected = [[nearest(mpmath.exp, each, bits=24) for each in row] for row in x.tolist()]
    assert portable_math.exp_float32(x).tolist() == expected


def test_cos_and_sin_are_correctly_rounded_to_float32():
    random = np.random.default_rng(1)
    any_size = np.ldexp(random.uniform(-1, 1, 8000), random.integers(-40, 31, 8000))
    # Subtracting quarter turns cancels the most bits next to their multiples. Integers are RoPE's fastest frequency.
    near_zeros = np.concatenate([np.arange(1000), random.integers(0, 2**22, 1000)]) * (math.pi / 2)
    integers = [11, 355, 52174, 260515, 573204, 5419351, portable_math.MAX_ANGLE]
    angles = np.concatenate([any_size, near_zeros, integers]).astype(np.float32)
    cos, sin = portable_math.cos_sin(angles)
    assert cos.tolist() == [nearest(mpmath.cos, angle, bits=24) for angle in angles.tolist()]
    assert sin.tolist() == [nearest(mpmath.sin, angle, bits=24) for angle in angles.tolist()]


@pytest.mark.parametrize("angle", [math.nan, math.inf, -2.0 * portable_math.MAX_ANGLE])
def test_an_angle_beyond_the_limit_is_refused(angle):
    with pytest.raises(ValueError, match="beyond the limit"):
        portable_math.cos_sin([0.0, angle])
