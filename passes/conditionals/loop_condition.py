"""A loop on a whole tensor has no elementwise meaning. Left alone it fails obscurely, or never ends."""

from graphfix._engine.rules import Context, Outcome, Promise, Restructured, rule
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import WHILES, skip
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.plan import may_be_one
from graphfix.passes.conditionals.select import only_element
from graphfix.passes.conditionals.traced import narrowed


@rule(wording.LOOP_RULE, on=WHILES, promise=Promise.WAS_AN_ERROR)
def loop_condition(node: Node, context: Context) -> Outcome | None:
    """A while loop whose condition has many elements stops with an error that gives its line."""
    scalar = _own_condition(node)
    wide = None if scalar is None else narrowed(scalar)
    if scalar is None or wide is None or wide.shape.rank is None:
        return None
    if context.options.offline:
        return wording.loop_declined()
    error = wording.loop_error(node.line)
    if not may_be_one(wide.shape):
        raise error
    context.edit.replace(scalar, context.edit.emit(only_element, wide, error, like=scalar.node))
    return Restructured(also=(wording.loop_declined(),))


def _own_condition(loop: Node) -> Value | None:
    """The user's condition, without the limit on iterations that TensorFlow may have added to it."""
    if not (functions := bodies(loop)) or not functions[0].results:
        return None
    value = skip(functions[0].results[0])
    return skip(value.node.inputs[1]) if value.op == "LogicalAnd" else value
