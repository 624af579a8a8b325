"""What the names in a formula mean on NumPy arrays of high-precision numbers."""

import functools
import itertools

import numpy as np

from .functions import FUNCTIONS, INF, NAN, ONE, ZERO, mp
from .tape import Number


def names(tape):
    def each(function, arity=1):
        return np.frompyfunc(lambda *xs: function(*map(tape.number, xs)), arity, 1)

    def choose(test, a, b):
        """Always a new number, so that later indices do not depend on the outcome."""
        chosen = a if test else b
        if test is None:
            return tape.record(NAN, [a, b], [NAN, NAN])
        return tape.record(chosen.value, [chosen], [ONE], is_linear=chosen.is_linear)

    def where(test, a, b):
        return np.frompyfunc(lambda t, a, b: choose(bool(t), tape.number(a), tape.number(b)), 3, 1)(test, a, b)

    def weight(test):
        return np.frompyfunc(as_weight, 2, 1)(test, np.arange(test.size).reshape(test.shape).astype(object))

    def as_weight(test, place):
        number = tape.number(bool(test))
        number.inputs = 1 << (100 + place)  # past the bits of the inputs
        return number

    def total(x, axis=-1, keepdims=True):
        return x.sum(axis, keepdims=keepdims)

    def shifted(x):
        """x less its largest element, which is taken for a constant, and that element."""
        largest = _values(x).max(-1, keepdims=True)
        top = np.frompyfunc(lambda value: Number(tape, ZERO if value == -INF else value), 1, 1)(largest)
        return each(lambda a, b: tape.record(a.value - b.value, [a], [ONE]), 2)(x, top), top

    def softmax(x):
        e = found["exp"](shifted(x)[0])
        return e / total(e)

    def logsumexp(x):
        lowered, top = shifted(x)
        return found["log"](total(found["exp"](lowered))) + top

    def norm(x):
        squares = total(x * x)
        for number in np.ravel(squares):
            if mp.isnan(number.value) or 0 < number.value < tape.noise.precision.tiny:
                tape.lost_in_norm |= number.inputs
        return found["sqrt"](squares)

    def loop(body, x, count):
        for _ in range(count):
            x = body(x)
        return x

    maximum = each(lambda a, b: choose(tape.exceeds(b, a), b, a), 2)
    found = {name: each(functools.partial(tape.apply, name)) for name in FUNCTIONS}
    return found | {
        "atan2": each(tape.atan2, 2),
        "square": lambda x: x * x,
        "rsqrt": lambda x: 1 / found["sqrt"](x),
        "maximum": maximum,
        "minimum": each(lambda a, b: choose(tape.exceeds(a, b), b, a), 2),
        "relu": lambda x: maximum(0, x),
        "above": each(tape.exceeds, 2),
        "is_nan": each(lambda a: mp.isnan(a.value)),
        "where": where,
        "weight": weight,
        "sum": total,
        "mean": lambda x, axis=-1, keepdims=True: total(x, axis, keepdims) / x.shape[axis],
        "prod": lambda x: x.prod(-1, keepdims=True),
        "cumsum": lambda x: x.cumsum(-1),
        "softmax": softmax,
        "logsumexp": logsumexp,
        "cross_entropy": lambda labels, x: total(labels * (logsumexp(x) - x)),
        "variance": lambda x: total((x - total(x) / x.shape[-1]) ** 2) / x.shape[-1],
        "det": lambda a: np.array([(a[0] * _cross(a[1], a[2])).sum()]),
        "segments": lambda x, ids: np.array([x[np.equal(ids, i)].sum(0) for i in range(max(ids) + 1)]),
        "norm": norm,
        "norm1": lambda x: total(found["abs"](x)),
        "normalize": lambda x: x / found["sqrt"](maximum(total(x * x), 1e-12)),
        "c": lambda array: each(lambda number: number)(np.array(array, object)),
        "like": lambda x, other: np.broadcast_to(x, other.shape),
        "gather": lambda x, ids: x[ids],
        "concat": np.concatenate,
        "cross": _cross,
        "eigh": functools.partial(_eigh, tape),
        "svd": functools.partial(_svd, tape),
        "call": lambda body: body(),
        "cond": lambda taken, other: taken(),
        "loop": loop,
        **{name: getattr(np, name) for name in ("transpose", "reshape", "stack", "einsum", "diag")},
    }


_values = np.frompyfunc(lambda number: number.value, 1, 1)


def _cross(a, b):
    ahead, behind = [1, 2, 0], [2, 0, 1]
    return a[..., ahead] * b[..., behind] - a[..., behind] * b[..., ahead]


def _eigh(tape, a):
    """mpmath finds the eigenvectors. In their basis, perturbation theory gives the first two derivatives."""
    size = len(a)
    values = _values(a)
    values = tape.noise.matrix((values + values.T) / 2)
    if all(map(mp.isfinite, values.flat)):
        spectrum, basis = mp.eigsy(mp.matrix(values.tolist()))
    else:
        spectrum, basis = [NAN] * size, mp.ones(size) * NAN
    basis = np.array(basis.tolist(), object)

    def turned(i, j):
        outer = np.outer(basis[:, i], basis[:, j])
        value = tape.noise.result(spectrum[i]) if i == j else ZERO
        return tape.record(value, list(a.flat), list(((outer + outer.T) / 2).flat))

    b, ratios, mixing = (np.empty((size, size), object) for _ in range(3))
    for i, j in itertools.combinations_with_replacement(range(size), 2):
        b[i, j] = b[j, i] = turned(i, j)
    others = [[k for k in range(size) if k != j] for j in range(size)]
    gaps = {(i, j): _gap(tape, b[j, j], b[i, i]) for j in range(size) for i in others[j]}
    for i, j in gaps:
        ratios[i, j] = b[i, j] / gaps[i, j]
    for i, j in gaps:
        mixing[i, j] = ratios[i, j] + sum(b[i, k] * ratios[k, j] for k in others[j] if k != i) / gaps[i, j]
    for j in range(size):
        mixing[j, j] = 1 - sum(ratios[k, j] * ratios[k, j] for k in others[j]) / 2
    eigenvalues = np.array([b[j, j] + sum(b[j, k] * ratios[k, j] for k in others[j]) for j in range(size)])
    return eigenvalues, np.frompyfunc(lambda value: Number(tape, value), 1, 1)(basis) @ mixing


def _gap(tape, a, b):
    """Unlike a difference in the formula, this one is never taken to be 0 all around."""
    gap = a.value - b.value
    is_noise = abs(gap) < abs(a.value) * mp.eps * 2**32
    return tape.record(ZERO if is_noise else gap, [a, b], [ONE, -ONE])


def _svd(tape, a):
    squares, right = _eigh(tape, a.T @ a)
    values = np.array([tape.apply("sqrt", tape.apply("abs", square)) for square in squares])
    return values[::-1], (a @ right / values)[:, ::-1], right[:, ::-1]
