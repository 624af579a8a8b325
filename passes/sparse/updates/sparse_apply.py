"""A dense optimizer update of a sparse gradient touches only the rows of the batch."""

from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Decline, Declined, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node
from graphfix._ir.paths import upstream
from graphfix.passes.sparse import variables
from graphfix.passes.sparse.merging import batch_size, is_looked_up
from graphfix.passes.sparse.placement import colocate, is_remote, shape_of
from graphfix.passes.sparse.rows import DENSIFIERS, REDUCTIONS, Rows, rows_of
from graphfix.passes.sparse.updates.applying import apply_immediately
from graphfix.passes.sparse.updates.deferring import defer
from graphfix.passes.sparse.updates.fused_updates import FUSED, spell_out
from graphfix.passes.sparse.updates.idle import idle_step
from graphfix.passes.sparse.updates.scattering import is_measured, linear_leaf, scatter_directly
from graphfix.passes.sparse.updates.updates import Update, Updates

_REMOTE = (
    "it is on a parameter server, where another worker could write between a gather and its scatter, "
    "or read a row that has not been caught up",
    "Use plain SGD, or an optimizer with a sparse kernel such as tf_keras.optimizers.legacy.Adagrad.",
)


@rule("sparse-apply", on=variables.WRITES | FUSED.keys(), promise=Promise.DENSE_RESULT, stage=Stage.SPEED)
def sparse_apply(node: Node, context: Context) -> Outcome | None:
    """Update only the rows that the batch touched, and catch the others up exactly when they are next read."""
    write = spell_out(node, context) if node.op in FUSED else node
    update = write and context.facts[Updates].of(write)
    if not update:
        return _remote_whole_read(node, context.facts) or _lost_rows(node, context.facts)
    if node is write and write is not update.writes[-1]:
        return None
    handle = update.table
    table = variables.describe(handle, update.shape(handle), context.facts)
    gradients = [context.facts.root(rows_of(value.node)) for value in update.values if value.op in DENSIFIERS]
    try:
        how = _rewrite(update, context)
    except Decline as decline:
        return _stays_dense(table, decline.outcome.message, decline.outcome.advice)
    context.facts.module.applied_by_rows.update(dict.fromkeys(gradients, update.rows))
    colocate(context.edit, handle, context.facts)
    context.facts.forget()
    return Repaired(f"The update of {table} touches only the rows in the batch. {how}")


def _stays_dense(table: str, reason: str, advice: str) -> Declined:
    return Declined(f"The update of {table} stays dense, and right: {reason}.", advice)


def _remote_whole_read(write: Node, facts: Facts) -> Declined | None:
    """On a parameter server an optimizer keeps its own sparse branch, which may still fetch a whole slot."""
    handle = variables.handle_of(write)
    if write.op not in variables.WRITES or not is_remote(handle, facts):
        return None
    if not variables.has_lookups(handle, facts):
        return None
    shape = shape_of(handle, facts)
    for read in upstream(value.node for value in write.inputs):
        if read.op == "ReadVariableOp" and read.output.shape == shape and variables.uses_of(read, facts).others:
            return _stays_dense(variables.describe(handle, shape, facts), *_REMOTE)
    return None


def _lost_rows(write: Node, facts: Facts) -> Declined | None:
    """A large table that is looked up, and whose sparse gradient meets an op that no analysis follows."""
    rows, handle = facts[Rows], variables.handle_of(write)
    change = write.inputs[1] if write.op in variables.ASSIGNS else None
    if change is None or not (height := rows.height(change)) or not variables.is_large(height.rows, change.shape):
        return None
    if not variables.has_lookups(handle, facts):
        return None
    for node in sorted(upstream([change.node]), key=facts[Updates].position):
        taken = [*node.inputs, *(result for body in bodies(node) for result in body.results)]
        takes_rows = any(found.leaves and found.height == height for found in filter(None, map(rows, taken)))
        if takes_rows and node.op not in REDUCTIONS | variables.MEASURES and not any(map(rows, node.outputs)):
            reason = f"its gradient goes through {node.op}, which graphfix cannot follow row by row"
            table = variables.describe(handle, change.shape, facts)
            return _stays_dense(table, reason, "Clip or scale it with elementwise ops and reductions.")
    return None


def _rewrite(update: Update, context: Context) -> str:
    facts, options = context.facts, context.options
    remote = any(is_remote(handle, facts) for handle in update.variables)
    if (leaf := linear_leaf(update, facts)) and (remote or not is_measured(update, leaf)):
        scatter_directly(update, leaf, context, checked=is_looked_up(leaf, facts))
        return "It is linear, so it is one scatter."
    if remote:
        raise Decline(*_REMOTE)
    if update.stale or any(variables.handle_of(write) not in update.variables for write in update.writes):
        raise Decline("it uses a copy of the table from before another write")
    if options.sparse == "lazy":
        if dense := update.dense_input(facts):
            raise Decline(f"every row gets a share of a dense tensor (from {dense.op}), as with tied weights")
        apply_immediately(update, context)
        return 'Idle rows stand still, as sparse="lazy" asks. This differs from dense training.'

    step = idle_step(update, list(update.variables), facts)
    if not variables.is_large(update.rows, update.shape(update.table), batch_size(update.sources, facts)):
        raise Decline("the table is too small to gain, for a batch of this size")
    if step.changes_nothing:
        apply_immediately(update, context)
        return "The other rows do not change in a dense step either."
    if options.offline or options.sparse == "immediate":
        where = "a rewritten file has nothing beside it to catch" if options.offline else 'sparse="immediate" never'
        raise Decline(
            f"idle rows change on every step, and {where} {'outside reads' if options.offline else 'defers them'}",
            "Train with @graphfix.optimize and its defaults, or choose lazy updates if idle rows may stand still.",
        )
    if facts.module.deferrals is None:
        facts.module.could_defer = True
        raise Decline(
            "idle rows change on every step, and cannot be deferred in a graph that graphfix does not call itself",
            "Put @graphfix.optimize on the outermost function.",
        )
    facts.module.add_deferral(defer(update, context))
    return "Each idle row is caught up before it is next read, so the result is that of the dense update."
