"""The functions of csrc/cpu/simd_math.h keep the error bounds that their comments state."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mpmath
import pytest
import torch

from pydevsync import _cpu
from pydevsync._backends.memory import DTYPE_CODES


class Function(NamedTuple):
    """One function of the header, with its allowed error in units in the last place."""

    number: int
    lowest: float
    highest: float
    in_torch: Callable
    in_mpmath: Callable
    allowed_error: Callable


# The numbers are those of MathFunction in csrc/cpu/kernels.h.
FUNCTIONS = {
    "exp2": Function(0, -1100, 0, torch.exp2, lambda x: mpmath.power(2, x), lambda x: 3.5),
    "exp": Function(1, -800, 0, torch.exp, mpmath.exp, lambda x: 3.5 + 1.5 * x.abs()),
    "log1p": Function(2, -0.999999, 0, torch.log1p, mpmath.log1p, lambda x: 4),
    "tanh": Function(3, -1e30, 1e30, torch.tanh, mpmath.tanh, lambda x: 4),
}


@pytest.fixture(params=_cpu.instruction_sets())
def evaluate(request):
    """Return a function that evaluates one of FUNCTIONS on an instruction set of this processor."""
    instruction_set = _cpu.instruction_sets().index(request.param)

    def evaluate(name, inputs):
        values = inputs.clone()
        dtype_code = DTYPE_CODES[values.dtype]
        number = FUNCTIONS[name].number
        _cpu.sample_math(instruction_set, number, dtype_code, values.data_ptr(), len(values))
        return values

    return evaluate


def assert_within_bound(name, inputs, results, expected, errors):
    """Check the absolute errors. Near the subnormal range, results need only be tiny."""
    limits = torch.finfo(inputs.dtype)
    _, exponents = torch.frexp(expected)
    units = torch.ldexp(torch.full_like(expected, limits.eps / 2), exponents)
    is_normal = expected.abs() >= 2 * limits.smallest_normal
    assert (results[~is_normal].abs() <= 3 * limits.smallest_normal).all()

    share_of_bound = errors / units / FUNCTIONS[name].allowed_error(inputs.double())
    share_of_bound = share_of_bound.where(is_normal, 0).nan_to_num(math.inf)
    worst = share_of_bound.argmax()
    assert share_of_bound[worst] <= 1, (
        f"{name}({inputs[worst].item()!r}) errs by {(errors / units)[worst]:.2f} units"
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("step", [16_381, pytest.param(1, marks=pytest.mark.huge)])
def test_float32_across_its_bit_patterns(evaluate, name, step):
    function = FUNCTIONS[name]
    span = step << 20
    for start in range(-(2**31), 2**31, span):
        patterns = torch.arange(start, min(start + span, 2**31), step)
        inputs = patterns.int().view(torch.float32)
        inputs = inputs[(inputs >= function.lowest) & (inputs <= function.highest)]
        if not len(inputs):
            continue
        results = evaluate(name, inputs)
        expected = function.in_torch(inputs.double())
        assert_within_bound(name, inputs, results, expected, (results - expected).abs())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_against_more_digits(evaluate, name):
    function = FUNCTIONS[name]
    exponents = torch.empty(600, dtype=torch.float64).uniform_(-12, 10)
    exponents[:50] *= 30
    inputs = torch.cat([exponents.exp2(), -exponents.exp2()])
    inputs = inputs[(inputs >= function.lowest) & (inputs <= function.highest)]

    results = evaluate(name, inputs)

    with mpmath.workdps(40):
        exact = [function.in_mpmath(mpmath.mpf(value)) for value in inputs.tolist()]
        pairs = zip(exact, results.tolist(), strict=True)
        errors = [float(abs(expected - result)) for expected, result in pairs]
    expected = inputs.new_tensor([float(value) for value in exact])
    assert_within_bound(name, inputs, results, expected, inputs.new_tensor(errors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("exp2", [0, -math.inf, math.nan], [1, 0, math.nan]),
        ("exp", [0, -math.inf, math.nan], [1, 0, math.nan]),
        ("tanh", [0, math.inf, -math.inf, math.nan], [0, 1, -1, math.nan]),
    ],
)
def test_special_values_are_exact(evaluate, dtype, name, inputs, expected):
    results = evaluate(name, torch.tensor(inputs, dtype=dtype))
    expected = torch.tensor(expected, dtype=dtype)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
