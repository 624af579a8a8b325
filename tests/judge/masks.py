"""Random nests of poles, norms, masks and weights, on inputs with exact zeros, ones, ties and overflow."""

import numpy as np

from .formula import Formula

_FUNCTIONS = ["log", "log", "exp", "sin", "cos", "sigmoid", "tanh", "acos", "abs", "sqrt", "sqrt", "square", "log1p"]
# `A` is the operand, and every result has the shape of x.
_UNARY = [
    *(f"{name}(A)" for name in [*_FUNCTIONS, "expm1", "relu"]),
    *(f"A ** {p}" for p in (0.5, "(1 / 3)", 1.5, 2, 3)),
    "1 / A",
    "1 + A",
    "1 - A",
    "A / 2",
    "SCALE * A",
    "A + EPSILON",
    "maximum(A, 0.25)",
    "like(sum(A), x)",
    "like(A[:, :1], x)",
    "norm(A) + 0.5 * w",
    "sqrt(sum(A * A)) * w",
    "A / norm(A)",
    "A / norm1(A)",
    "A * rsqrt(sum(square(A)))",
    "A / (norm(A) + EPSILON)",
    "tanh(norm(A)) * A / norm(A)",
    "atan2(A, w)",
    "A * log(A)",
    "1 / (1 + exp(-A))",
    "log(1 + exp(A))",
]
_MASKINGS = ["w * A", "w * A", "weight(m) * A", "where(m, A, w)", "where(above(x, 0), A, x)", "where(m, A, 0)"]
_BINARY = ["A + B", "A - B", "A * B", "A / B", "where(m, A, B)"]


def masks(draw):
    statements = []

    def named(text):
        statements.append(f"{'abdefghijknopqrstuvyz'[len(statements)]} = {text}")
        return statements[-1][0]

    def fill(template, operand):
        """An operand that is used twice gets a name, so that it is one tensor."""
        if template.count("A") - template.count("SCALE") > 1 and len(operand) > 1:
            operand = named(operand)
        template = template.replace("SCALE", repr(draw.scale())).replace("EPSILON", repr(draw.epsilon()))
        return f"({template.replace('A', operand)})"

    def nest(depth):
        kind = draw.random()
        if depth == 0:
            return "x" if kind < 0.75 else "w"
        if kind < 0.22:
            return fill(draw.choice(_BINARY), nest(depth - 1)).replace("B", nest(draw.randrange(depth)))
        if kind < 0.25:
            return f"call(lambda: {nest(depth)})"
        if kind < 0.27:
            return f"cond(lambda: {nest(depth)}, lambda: x)"
        if kind < 0.28:
            return f"loop(lambda x: {draw.choice(_FUNCTIONS)}(x), {nest(depth - 1)}, {draw.choice([1, 2])})"
        return fill(draw.choice(_MASKINGS if kind < 0.45 and depth > 1 else _UNARY), nest(depth - 1))

    has_missing_labels = draw.chance(0.04)
    last = nest(draw.choice([2, 2, 3, 3, 4]))
    if has_missing_labels:
        last = f"where(is_nan(w), 0, square({last} - w))"
    return Formula("; ".join([*statements, last]), special_calls(draw, has_missing_labels), by_rows=True)


def special_calls(draw, has_missing_labels=False):
    """One call whose rows are special in many ways, and one whose rows are all ordinary."""
    special = [0, 0, 0, 1, 1, -1, draw.overflowing, -draw.overflowing]
    x, w = (draw.sprinkled(draw.positive(10, 2) * 1.4 - 0.5, special, 0.5) for _ in range(2))
    x[:2], w[1:3], w[3], x[4, 1] = 0, 0, x[3], x[4, 0]
    x[5] = draw.normal(2) * draw.choice([draw.tiny(), draw.small()])
    draw.choice([x, w])[6, 0] = draw.choice([draw.tiny(), draw.large(), np.inf, -np.inf])
    if has_missing_labels:
        w[7:, 0] = np.nan
    return [(x, w), (draw.positive(10, 2), draw.positive(10, 2))]
