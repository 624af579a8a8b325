"""A lookup takes its rows from the variable, not from a copy of the whole table."""

from dataclasses import replace

from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.graph import Node
from graphfix.passes.sparse import variables
from graphfix.passes.sparse.placement import colocate
from graphfix.passes.sparse.rows import static_height
from graphfix.passes.sparse.variables import READS


@rule("sparse-lookup", on="ReadVariableOp", promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_lookup(read: Node, context: Context) -> Outcome | None:
    """Gather rows straight from a table, instead of reading or casting all of it first."""
    facts, table = context.facts, read.output
    height = static_height(table)
    if height is None or table.dtype is None or not table.dtype.is_floating:
        return None
    if variables.uses_of(read, facts).others:
        return None
    # After one sparse access, every read of a variable is a copy. So make the first only if no whole read is left.
    users = variables.all_accesses(read.inputs[0], facts)
    is_scattered = any(user.op.startswith(("ResourceScatter", "ResourceSparseApply")) for user in users)
    if not (is_scattered or (variables.is_large(height.rows, table.shape) and all(x.op in READS for x in users))):
        return None
    reads = {user: variables.uses_of(user, facts) for user in users if user.op in READS}
    if not any(uses.lookups for uses in reads.values()) or (not is_scattered and any(x.others for x in reads.values())):
        return None
    # All of this graph's reads go at once: Keras makes one only to ask for the table's length.
    freed = {x: uses for x, uses in reads.items() if x.graph is read.graph and x.op == read.op and not uses.others}
    for node, uses in freed.items():
        variables.release(uses, context.edit, facts)
        for lookup in uses.lookups:
            variables.gather_in_place(lookup, context.edit)
        facts.module.loosened[node] = None
    colocate(context.edit, read.inputs[0], facts)
    message = f"A lookup in {variables.describe(read.inputs[0], table.shape, facts)} no longer copies the table."
    first, *rest = [Repaired(message, at=x.lookups[0].gather) for x in freed.values() if x.lookups] or [Repaired("")]
    return replace(first, also=tuple(rest))
