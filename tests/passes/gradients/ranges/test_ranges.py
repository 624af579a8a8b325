"""Every transfer function of the ranges, against what TensorFlow's kernels give on points of a grid of ranges."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._ir.live import read_concrete_function
from graphfix._ir.ops import op_def
from graphfix.passes.gradients.ranges import ranges
from graphfix.passes.gradients.ranges.intervals import INF, Range
from graphfix.passes.gradients.ranges.ranges import is_always_zero

FLOATS = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
EPS = {tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7, tf.float32: 2.0**-23, tf.float64: 2.0**-52}
EXTREME = {tf.float16: 2.0**13, tf.bfloat16: 2.0**100, tf.float32: 2.0**100, tf.float64: 2.0**600}
POINTS = [0.25, 0.5, 1, 2, 3, 9, 12, 20]
CLOSED = [Range(-20, -9), Range(-2, -1), Range(0.25, 0.5), Range(1, 1), Range(9, 20)]
ORDINARY = [
    *CLOSED,
    *(Range(0, 0), Range(-1, 0), Range(0, 1), Range(-1, 1), Range(0, 3, nonzero=True), Range(-2, 2, nonzero=True)),
    *(Range(), Range(0, INF), Range(1, INF, inf=True), Range(inf=True), Range(0, 1, nan=True)),
]


class Seeded(ranges.Ranges):
    """The analysis, given the ranges of a function's arguments."""

    def __init__(self, facts, seeds):
        super().__init__(facts)
        self.seeds = seeds

    def transfer(self, value):
        return self.seeds[value] if value in self.seeds else (yield from super().transfer(value))


def analysis(function, *specs):
    module = read_concrete_function(tf.function(function, autograph=False).get_concrete_function(*specs))
    facts, args, result = Facts(module), [node.output for node in module.main.args], module.main.results[0]
    return lambda *given: Seeded(facts, dict(zip(args, given)))(result)


def inside(x, known):
    ordinary = (known.low <= x) & (x <= known.high) & (known.inf | np.isfinite(x)) & ((x != 0) | (not known.nonzero))
    return ordinary | (np.isnan(x) & known.nan)


def faults(found, results, eps, operands):
    """What the results show that the range rules out. From an operand that is not finite, either flag warns of both."""
    inherits = found.nonfinite and any(operand.nonfinite for operand in operands)
    numbers = results[~np.isnan(results)]
    slack = 4 * eps * np.abs(np.where(np.isfinite(numbers), numbers, 0))
    checks = {
        "NaN": numbers.size < results.size and not (found.nan or inherits),
        "infinity": np.isinf(numbers).any() and not (found.inf or inherits),
        "zero": (numbers == 0).any() and not found.zero,
        "too low": (numbers + slack < found.low).any(),
        "too high": (numbers - slack > found.high).any(),
    }
    return [name for name, failed in checks.items() if failed]


def check(function, arity, dtype, reduces=False):
    """A function that reduces gets each pair of points as a row."""
    big = EXTREME.get(dtype)
    sizes = [1 / big, 2 / big, big, 2 * big] if big else []
    points = np.array([*POINTS, *sizes, INF] if big else [1, 2, 3, 9, 20], np.float64)
    points = np.array([0, *points, *-points, *([np.nan] if big else [])])
    grid = np.array(list(itertools.product(points, repeat=2 if reduces else arity)))
    columns = [grid] if reduces else list(grid.T)

    def run(kind):
        result = function(*(tf.cast(column, kind) for column in columns))
        return np.float64(result.numpy()).reshape(len(grid), -1), result.dtype

    results, result_type = run(dtype)
    finer = run(tf.float64)[0] if big and result_type == dtype else results  # it stands for the real numbers
    transfer = analysis(function, *(tf.TensorSpec(column.shape, dtype) for column in columns))
    extreme = [Range(*ends) for ends in (sizes[:2], sizes[2:]) if big]
    extreme += [-known for known in extreme]
    wrong = []
    # Beside an open end or a zero, products count as neither overflowing nor underflowing: hence two grids.
    for choices, usable in ((ORDINARY, ~np.isin(np.abs(grid), sizes).any(1)), (extreme + CLOSED, True)):
        within = {known: inside(grid, known) for known in choices}
        for operands in itertools.product(choices, repeat=arity):
            masks = [within[known].all(1) if reduces else within[known][:, i] for i, known in enumerate(operands)]
            if not (chosen := np.all(masks, 0) & usable).any():
                continue
            found = transfer(*operands)
            seen = faults(found, results[chosen], max(EPS.get(dtype, 0), EPS.get(result_type, 0)), operands)
            if found.low == found.high == 0 and np.nan_to_num(finer[chosen]).any():
                seen.append("not a real zero")
            wrong += [(seen, operands, found)] if seen else []
    assert not wrong, f"{len(wrong)} wrong in {dtype.name}, such as {wrong[0]}"


def raw(op):
    names = [argument.name for argument in op_def(op).input_arg]
    if op == "AddN":
        return lambda x, y: tf.add_n([x, y]), 2
    if op == "BiasAdd":
        return lambda x, y: tf.nn.bias_add(x[None], y), 2
    if op == "Betainc":
        return lambda x, y: tf.math.betainc(x, x, y), 2
    return lambda *inputs: getattr(tf.raw_ops, op)(**dict(zip(names, inputs))), len(names)


ELEMENTWISE = (ranges._SIMPLE.keys() | kinds.DIFFERENTIABLE) - kinds.ROW_WISE - kinds.SELECTS - {"Cast", "ComplexAbs"}


@pytest.mark.parametrize("op", sorted(ELEMENTWISE))
def test_elementwise_ops(op):
    kernels = [kernel for kernel in get_registered_kernels_for_op(op).kernel if kernel.device_type == "CPU"]
    types = {kind for kernel in kernels for limit in kernel.constraint for kind in limit.allowed_values.list.type}
    tried = [dtype for dtype in FLOATS if not types or dtype.as_datatype_enum in types]
    assert tried
    for dtype in tried:
        check(*raw(op), dtype)


def along_rows(op):
    return lambda x: getattr(tf.raw_ops, op)(input=x, axis=1)


def segments(op):
    return lambda x: op(tf.reshape(x, [-1]), np.arange(2 * x.shape[0]) // 2)


ROWS = {
    **{op: along_rows(op) for op in kinds.REDUCTIONS - {"All", "Any", "Prod"}},
    **{op: raw(op)[0] for op in kinds.ROW_WISE},
    "SegmentSum": segments(tf.math.segment_sum),
    "SegmentMean": segments(tf.math.segment_mean),
    "MatMul": lambda x: x[:, None, :1] @ x[:, 1:, None],
    "band": lambda x: tf.linalg.band_part(x[:, None], 0, 0),
    "diagonals": lambda x: tf.linalg.diag_part(tf.stack([x, x], 1), k=(0, 1), padding_value=7),
    "joins": lambda x: tf.concat([x, tf.ones_like(x), tf.zeros_like(x)], 1),
    "complex": lambda x: tf.abs(tf.cast(x, tf.complex128)),
}


@pytest.mark.parametrize("name", sorted(ROWS))
def test_ops_on_rows(name):
    check(ROWS[name], 1, tf.float32, reduces=True)


@pytest.mark.parametrize("power", [-2, -0.5, 0, 0.5, 1, 2, 3])
def test_constant_powers(power):
    check(lambda x: x**power, 1, tf.float32)


@pytest.mark.parametrize("source", [tf.float32, tf.float64, tf.int32])
@pytest.mark.parametrize("target", FLOATS)
def test_casts_to_floats(source, target):
    check(lambda x: tf.cast(x, target), 1, source)


INTEGERS = {
    "cast": (lambda x: tf.cast(tf.cast(x, tf.float32) / 4, tf.int32), 1, False),
    "narrow cast": (lambda x: tf.cast(tf.clip_by_value(x, -20, 20) * 20, tf.int8), 1, False),
    "quotient": (lambda x, y: tf.raw_ops.Div(x=x, y=tf.abs(y) + 1), 2, False),
    "product": (lambda x: tf.reduce_prod(x, 1), 1, True),
    "mean": (lambda x: tf.reduce_mean(x, 1), 1, True),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(name):
    function, arity, reduces = INTEGERS[name]
    check(function, arity, tf.int32, reduces)


@pytest.mark.parametrize("op", sorted(kinds.COMPARISONS))
def test_a_branch_knows_its_predicate(op):
    compare, _ = raw(op)
    for bound in (0.0, 1.0):
        check(lambda x, b=bound: tf.where(compare(x, tf.cast(b, x.dtype)), x, 9), 1, tf.float32)
        check(lambda x, b=bound: tf.where(compare(tf.cast(b, x.dtype), x), tf.cast(9, x.dtype), -x), 1, tf.float32)
        check(lambda x, b=bound: tf.where(~(compare(x, tf.cast(b, x.dtype)) | (x > 2)), x, 9), 1, tf.float32)


def test_a_long_predicate_is_read_as_far_as_it_can_be():
    def positive(count, x):
        test = x > 0
        for _ in range(count):
            test &= x < 5
        return tf.where(test, x, 1.0)

    near, far = (analysis(functools.partial(positive, n), tf.TensorSpec([2]))(Range()) for n in (10, 200))
    assert (near.low, near.high, near.zero) == (0, 5, False)
    assert (far.low, far.high) == (-INF, 5)


@pytest.mark.parametrize("function", [tf.sigmoid, tf.exp, tf.sqrt, lambda x: tf.math.expm1(tf.exp(x))])
def test_an_underflow_or_a_nan_is_no_real_zero(function):
    traced = tf.function(lambda x: function(-1000 - tf.abs(x))).get_concrete_function(tf.TensorSpec([2]))
    module = read_concrete_function(traced)
    assert not is_always_zero(Facts(module), module.main.results[0])
