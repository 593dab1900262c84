"""No code that reaches an answer takes a transcendental function or a float sum from libm, NumPy or BLAS.

`tests/models/test_exact_operations.py` checks the same of torch, as the code runs.
"""

import ast
from pathlib import Path

import pytest

import steadylm

PACKAGE = Path(steadylm.__file__).parent
EXEMPT = {
    "kernels/cuda": "a GPU has an arithmetic of its own",
    "kernels/recurrent_reference.py": "the reference kernels promise no bits",
    "scheduler/sequence.py": "the length of a draft does not change the answer",
}
INEXACT_NAMES = (
    "exp exp2 expm1 log log2 log10 log1p logaddexp pow power float_power cbrt hypot erf erfc gamma lgamma"
    " sin cos tan sinh cosh tanh asin acos atan atan2 arcsin arccos arctan arctan2"
    " sum mean average std var dot vdot inner matmul einsum tensordot interp linalg fft"
)
INEXACT = frozenset(INEXACT_NAMES.split())


def is_float_literal(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, float)


def is_inexact(node):
    match node:
        case ast.Attribute(ast.Name("math" | "np"), name):
            return name in INEXACT
        case ast.ImportFrom("math" | "numpy", aliases):
            return any(alias.name in INEXACT for alias in aliases)
        case ast.BinOp(base, ast.Pow(), exponent) | ast.Call(ast.Name("pow"), [base, exponent]):
            is_fraction = any(is_float_literal(each) or isinstance(each, ast.Div) for each in ast.walk(exponent))
            return is_fraction or (is_float_literal(base) and base.value != 2)  # whole powers of 2 are exact
        case ast.BinOp(op=ast.MatMult()):
            return True
    return False


def inexact_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_inexact(node)]


@pytest.mark.parametrize("source", ["math.log(x)", "np.exp(x)", "x**-0.5", "x ** (1 / 3)", "1e4**x", "x @ y"])
def test_the_check_finds(source):
    assert inexact_lines(source) == [1]


def test_the_package_uses_portable_math():
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
    checked = [path for path in paths if not any(map(path.is_relative_to, EXEMPT))]
    assert not [f"{path}:{line}" for path in checked for line in inexact_lines((PACKAGE / path).read_text())]
