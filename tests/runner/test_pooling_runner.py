"""The last step of an embedding or a score uses no library's sum or exponential."""

import math

import numpy as np

from steadylm.protocol.pooling import PoolingParams
from steadylm.runner.pooling_runner import _postprocess


def postprocess(values, **params):
    return np.frombuffer(_postprocess(np.array(values, np.float32), PoolingParams(**params)), np.float32)


def test_normalizing_gives_a_unit_vector_and_leaves_zeros():
    assert postprocess([3, -4, 12], normalize=True, dimensions=2).tolist() == np.float32([0.6, -0.8]).tolist()
    assert postprocess([0, 0], normalize=True).tolist() == [0, 0]


def test_the_sigmoid_takes_any_finite_logit():
    expected = np.float32([0, math.exp(-80), 0.5, 1 / (1 + math.exp(-2)), 1])
    assert postprocess([-3e38, -80, 0, 2, 3e38], normalize=False, sigmoid=True).tolist() == expected.tolist()
