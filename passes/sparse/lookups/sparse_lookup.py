"""A lookup takes its rows from the variable, not from a copy of the whole table."""

from dataclasses import replace

from graphfix._analysis.op_kinds import READS
from graphfix._analysis.variables import all_accesses
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Restructured, Stage, rule
from graphfix._ir.graph import Node
from graphfix.passes.sparse.rows.placement import colocate
from graphfix.passes.sparse.rows.reads import describe_table, gather_in_place, is_large, release, uses_of
from graphfix.passes.sparse.rows.sparsity import static_height

_SCATTERS = ("ResourceScatter", "ResourceSparseApply", "Graphfix")  # how the names of such ops start


@rule("sparse-lookup", on="ReadVariableOp", promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_lookup(read: Node, context: Context) -> Outcome | None:
    """Gather rows straight from a table, instead of reading or casting all of it first."""
    facts, table = context.facts, read.output
    height = static_height(table)
    if height is None or table.dtype is None or not table.dtype.is_floating:
        return None
    if uses_of(read, facts).others:
        return None
    # After one sparse access, every read of a variable is a copy. So make the first only if no whole read is left.
    users = all_accesses(read.inputs[0], facts)
    is_scattered = any(user.op.startswith(_SCATTERS) for user in users)
    if not (is_scattered or (is_large(height.rows, table.shape) and all(x.op in READS for x in users))):
        return None
    reads = {user: uses_of(user, facts) for user in users if user.op in READS}
    if not any(uses.lookups for uses in reads.values()) or (not is_scattered and any(x.others for x in reads.values())):
        return None
    # All of this graph's reads go at once: Keras makes one only to ask for the table's length.
    freed = {x: uses for x, uses in reads.items() if x.graph is read.graph and x.op == read.op and not uses.others}
    for uses in freed.values():
        release(uses, context.edit, facts)
        for lookup in uses.lookups:
            gather_in_place(lookup, context.edit)
    colocate(context.edit, read.inputs[0], facts)
    message = f"A lookup in {describe_table(read.inputs[0], table.shape, facts)} no longer copies the table."
    first, *rest = [Repaired(message, at=x.lookups[0].gather) for x in freed.values() if x.lookups] or [Restructured()]
    return replace(first, also=tuple(rest))
