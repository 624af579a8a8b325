"""What the log and the errors say about conditionals, so that a shim and a pass say the same."""

from collections.abc import Sequence

from graphfix._analysis.sizes import Layout, Size
from graphfix._engine.rules import Declined
from graphfix._errors import GraphfixError
from graphfix._ir.graph import Node
from graphfix._source import Line, describe

RULE = "select"
LOOP_RULE = "loop-condition"

REDUCE_FIRST = "For one decision for the whole tensor, test tf.reduce_all(...) or tf.reduce_any(...) of the predicate."
WHOLE_BATCH = (
    "The branches are scalars computed from a whole tensor, but the predicate has many elements, "
    "so the result is a tensor with one of those scalars in each place."
)
_LOOP_ADVICE = (
    "Loop while tf.reduce_any(condition), and update the elements that are not done yet under `if condition:` "
    "or with tf.where; or loop while tf.reduce_all(condition)."
)


class Obstacle(Exception):
    """Why a conditional cannot be elementwise. `problem` completes the sentence "..., but"."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.problem, self.advice = problem, advice

    def error(self, line: Line | None) -> GraphfixError:
        return GraphfixError(
            f"The conditional {describe(line)} has a predicate of more than one element, so it works elementwise "
            f"and every branch runs, but {self.problem}. {self.advice}"
        )

    def declined(self) -> Declined:
        return Declined(
            f"This conditional works only while its predicate has one element. With more, every branch would run, "
            f"but {self.problem}.",
            self.advice,
        )


def spell(layout: Layout) -> str:
    if not isinstance(layout, tuple):
        return "unknown"
    return "[" + ", ".join(str(size) if isinstance(size, int) else "?" for size in layout) + "]"


def repaired(own: Layout, readings: Sequence[str]) -> str:
    shape = f"shape {spell(own)}" if isinstance(own, tuple) else "unknown shape"
    lined_up = "".join(f" The predicate lines up with {reading}." for reading in dict.fromkeys(readings))
    return f"A conditional on a tensor of {shape} now selects element by element, as np.where does.{lined_up}"


def side_effect(node: Node) -> Obstacle:
    if "Assign" in node.op or "Scatter" in node.op or "Apply" in node.op:
        deed, instead = "assigns to a variable", "Let the branches compute the new value, and assign it afterwards."
    elif "Print" in node.op:
        deed, instead = "prints", "Print tf.boolean_mask(values, predicate) outside the conditional."
    elif "Assert" in node.op or "CheckNumerics" in node.op:
        deed, instead = "asserts", "Assert tf.reduce_all(~predicate | check) outside the conditional."
    else:
        deed, instead = f"runs {node.op}, which may have a side effect,", "Move that outside the conditional."
    where = f" {describe(node.line)}" if node.line else ""
    return Obstacle(f"a branch {deed}{where}".rstrip(","), f"{instead} {REDUCE_FIRST}")


def container_changed() -> Obstacle:
    advice = f"Assign the tensor to a name in each branch, and put that in the list or dict afterwards. {REDUCE_FIRST}"
    return Obstacle("a branch changes which tensors a Python list or dict holds, and would do so for all", advice)


def not_a_tensor(what: str) -> Obstacle:
    advice = f"Let the branches give dense tensors, and build the rest afterwards. {REDUCE_FIRST}"
    return Obstacle(f"a branch gives {what}, which cannot be selected element by element", advice)


def loop_variable_grows() -> Obstacle:
    advice = f"Start each value that the loop carries with the predicate's shape, and do not break. {REDUCE_FIRST}"
    return Obstacle("a value that the loop around it carries, or its break, would take the predicate's shape", advice)


def rank_needed() -> Obstacle:
    advice = f"Give each branch the predicate's shape, as tf.zeros_like(x) does in place of 0.0. {REDUCE_FIRST}"
    return Obstacle("the code after it needs a shape that would then depend on the number of elements", advice)


def structures_differ(outlines: Sequence[object]) -> Obstacle:
    given = " and ".join(str(outline).replace("'tensor'", "tensor") for outline in outlines)
    return Obstacle(f"the branches give {given}", "Let every branch give the same structure.")


def branches_differ(layouts: Sequence[Layout]) -> Obstacle:
    shapes = " and ".join(dict.fromkeys(map(spell, layouts)))
    return Obstacle(f"the branches give shapes {shapes}, which do not broadcast", REDUCE_FIRST)


def no_fit(own: Layout, full: Layout) -> Obstacle:
    problem = f"its shape {spell(own)} fits neither the leading nor the trailing axes of a result of {spell(full)}"
    return Obstacle(problem, f"Reshape the predicate to the rank of the result. {REDUCE_FIRST}")


def ambiguous(own: tuple[Size, ...] = (), full: tuple[Size, ...] = ()) -> Obstacle:
    """Without shapes, for a check that is made when the graph runs."""
    spare = ", ".join(["None"] * (len(full) - len(own) or 1))
    shapes = (f"its shape {spell(own)}", f"a result of {spell(full)}") if own else ("it", "the result")
    return Obstacle(
        f"{shapes[0]} fits both the leading and the trailing axes of {shapes[1]}",
        f"Write predicate[..., {spare}] for the leading axes (one flag an example), "
        f"or predicate[{spare}, ...] for the trailing axes (one flag a unit).",
    )


_TRACE_AGAIN = "Trace the Python function under graphfix.optimize, which selects before the result is used."


def shape_assumed(node: Node) -> Obstacle:
    where = f" {describe(node.line)}" if node.line else ""
    use = f"the {node.op}{where} was built for"
    if node.op == "Const":
        use = f"the constant {node.name!r}{where} may have been computed while tracing from"
    problem = f"its result would take the predicate's shape, and {use} the branches' shape"
    return Obstacle(problem, _TRACE_AGAIN)


def gradient_taken(difficulty: str) -> Obstacle:
    return Obstacle(f"its gradient has been taken already, and {difficulty}", _TRACE_AGAIN)


def loop_error(line: Line | None) -> GraphfixError:
    return GraphfixError(
        f"The loop condition {describe(line)} has more than one element. A loop cannot work elementwise. {_LOOP_ADVICE}"
    )


def loop_declined() -> Declined:
    return Declined("This loop works only while its condition has one element.", _LOOP_ADVICE)
