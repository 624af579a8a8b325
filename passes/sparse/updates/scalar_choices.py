"""A conditional on a scalar that updates a table becomes a choice between two idle steps, as `tf.where` is."""

import functools

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.op_kinds import ASSIGNS
from graphfix._analysis.variables import accesses, handle_of, written_variables
from graphfix._engine.options import Options
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir import calls
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import SINK, Node
from graphfix._ir.ops import IFS, is_pure
from graphfix.passes.sparse.lookups.sparse_branches import is_harmless, is_selectable
from graphfix.passes.sparse.rows.placement import shape_of
from graphfix.passes.sparse.rows.reads import is_large, uses_of
from graphfix.passes.sparse.rows.sparsity import DENSIFIERS, Rows
from graphfix.passes.sparse.updates.accumulators import clears
from graphfix.passes.sparse.updates.plan import Method
from graphfix.passes.sparse.updates.planning import make_plan


@rule("scalar-choice", on=SINK, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def scalar_choice(sink: Node, context: Context) -> Outcome | None:
    """Keep an update sparse where `if` or `tf.cond` chooses it by a scalar, such as the number of the step."""
    facts, options = context.facts, context.options
    conditionals = [node for node in sink.graph.nodes.values() if node.op in IFS] if options.host else []
    nodes = (node for graph in facts.module.graphs() for node in graph.nodes.values()) if conditionals else ()
    lengths = {sparse.height.rows for x in nodes if x.op in DENSIFIERS and (sparse := facts[Rows](x.output))}
    choices = [node for node in conditionals if _works_on_a_table(node, lengths, facts) and _can_select(node, facts)]
    if not choices or not any(before := _whole_passes(facts, options)):
        return None
    for node in choices:
        _select(node, context.edit)
    context.look_again()
    # Both sides now run on every step, which pays only if the table is then spared.
    return Restructured() if _whole_passes(facts, options) < before else None


def _whole_passes(facts: Facts, options: Options) -> tuple[int, int]:
    """How many elements of large tables the step would update by dense ops, and how many in one pass."""
    tables = [x for x in make_plan(facts, options).tables if is_large(x.update.rows, x.update.shape(x.update.table))]
    sizes = [(x.method, x.update.shape(x.update.table).num_elements() or 0) for x in tables]
    dense, one_pass = (sum(size for own, size in sizes if own is method) for method in (Method.DENSE, Method.ONE_PASS))
    return dense, one_pass


def _works_on_a_table(node: Node, lengths: set[int], facts: Facts) -> bool:
    shapes = [*(x.shape for x in node.outputs), *(shape_of(handle, facts) for handle in written_variables(node))]
    if not any(shape.rank and shape[0] in lengths and is_large(shape[0], shape) for shape in shapes):
        return False
    # Gradient accumulation is sparse as it stands, unless something else uses the whole table between its updates.
    accumulates = any(clears(inner, facts) for body in calls.bodies(node) for inner in body.nodes.values())
    reads = (x for handle in written_variables(node) for x in accesses(handle) if x.op == "ReadVariableOp")
    return not accumulates or any(read.output.shape.rank and uses_of(read, facts).others for read in reads)


def _can_select(node: Node, facts: Facts) -> bool:
    bodies, test = calls.bodies(node), node.inputs[0]
    inner = (x for body in bodies for x in body.nodes.values())
    is_scalar = bool(bodies) and test.dtype == tf.bool and test.shape.rank == 0
    can_run = is_scalar and all(x.op in ASSIGNS or x.op == "IdentityN" or is_harmless(x, facts) for x in inner)
    return can_run and all(is_selectable(output, facts) for output in node.outputs if output.uses)


def _select(node: Node, edit: Edit) -> None:
    """One branch runs after the other. The writes of the one that is not taken change nothing."""
    graph, results, earlier, writes = node.graph, [], list[Node](), []
    for is_first, body in zip((True, False), calls.bodies(node)):
        mark = edit.mark
        results.append(edit.inline(node, body))
        effects = [copy for copy in edit.created_since(mark) if not is_pure(copy)]
        for effect in effects:
            graph.add_controls(effect, earlier)
        earlier = effects
        writes += [(effect, is_first) for effect in effects if effect.op in ASSIGNS]
    for write, is_first in writes:
        edit.emit(functools.partial(_write_if, write, is_first, edit), node.inputs[0], in_place_of=[write])
        edit.remove(write)
    for output, chosen, other in zip(node.outputs, *results):
        if output.uses:
            edit.replace(output, edit.emit(tf.where, node.inputs[0], chosen, other))
    edit.remove(node)


def _write_if(write: Node, wanted: bool, edit: Edit, test: tf.Tensor) -> None:
    handle, value = edit.tensor(handle_of(write)), edit.tensor(write.inputs[1])
    otherwise = tf.zeros([], value.dtype)
    if write.op == "AssignVariableOp":
        otherwise = tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
        otherwise.set_shape(value.shape)
    replay(write, [handle, tf.where(test, *((value, otherwise) if wanted else (otherwise, value)))])
