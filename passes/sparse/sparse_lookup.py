"""A lookup takes its rows from the variable, not from a copy of the whole table."""

from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.graph import Node
from graphfix.passes.sparse import variables
from graphfix.passes.sparse.placement import colocate
from graphfix.passes.sparse.rows import static_height


@rule("sparse-lookup", on="ReadVariableOp", promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_lookup(read: Node, context: Context) -> Outcome | None:
    """Gather rows straight from a table, instead of reading or casting all of it first."""
    facts, table = context.facts, read.output
    height = static_height(table)
    if height is None or table.dtype is None or not table.dtype.is_floating:
        return None
    uses = variables.uses_of(read, facts)
    if uses.others:
        return None
    # After one sparse access, every read of a variable is a copy. So make the first only if no whole read is left.
    users = variables.all_accesses(read.inputs[0], facts)
    if not any(user.op.startswith(("ResourceScatter", "ResourceSparseApply")) for user in users):
        whole = any(user.op not in variables.READS or variables.uses_of(user, facts).others for user in users)
        if whole or not variables.is_large(height.rows, table.shape):
            return None
    if not any(variables.uses_of(user, facts).lookups for user in users if user.op in variables.READS):
        return None
    variables.release(uses, context.edit, facts)
    for lookup in uses.lookups:
        variables.gather_in_place(lookup, context.edit)
    colocate(context.edit, read.inputs[0], facts)
    facts.module.loosened[read] = None
    if not uses.lookups:
        return Repaired("")
    name = variables.describe(read.inputs[0], table.shape, facts)
    return Repaired(f"A lookup in {name} no longer copies the table.", at=uses.lookups[0].gather)
