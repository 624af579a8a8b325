"""A lookup commutes with whatever is done to a table row by row, or to the order of its rows.

`gather(f(table), ids)` becomes `f(gather(table, ids))`. The gradient of `f` is row-wise too, so `Rows` follows it to
the update. Only where `f` moves rows, as a padding row does, must the gradient's ids be moved back.
"""

import functools
from collections.abc import Iterator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.liveness import Liveness, reaches_a_result
from graphfix._analysis.variables import is_written
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Repaired, Restructured, Stage, rule
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import ancestors, postorder, walk
from graphfix._source import an_op
from graphfix.passes.sparse.rows.blocks import SHIFTING, Block, row_blocks
from graphfix.passes.sparse.rows.merging import Merge, ids_of
from graphfix.passes.sparse.rows.reads import Lookup, describe_table, is_large, is_row_gather, may_change_gradients
from graphfix.passes.sparse.rows.rowwise import RowValues, is_long, on_rows, pick_rows, region, whole_user
from graphfix.passes.sparse.rows.sparsity import Rows, is_zero, rows_of, static_height

_BAGS = {f"SparseSegment{kind}{count}" for kind in ("Sum", "Mean", "SqrtN") for count in ("", "WithNumSegments")}


@rule("transformed-table", on=kinds.GATHERS | _BAGS, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def transformed_table(node: Node, context: Context) -> Outcome | None:
    """Transform the rows that are looked up, where the whole table was normalised, scaled or padded first."""
    edit, facts, (table, ids, *segments) = context.edit, context.facts, node.inputs
    is_plain = skip(table, ["Identity", "Cast"]).op == "ReadVariableOp"
    is_real = table.dtype is not None and (table.dtype.is_floating or table.dtype.is_bool)  # or a test of real rows
    if (is_plain and node.op in kinds.GATHERS) or not (_is_lookup(node, facts) and is_real):
        return None
    made = postorder([table], lambda value: _sources(value, facts))
    if _drop_custom_gradients(made, ids, context):
        return Restructured()
    reads = [value for value in made if value.op == "ReadVariableOp"]
    if not reads:
        return _cannot_follow(made, ids, facts)
    if not any(_is_large(value, ids) for value in made):
        return None
    if not is_plain and whole_user(table, facts, but=lambda user: _is_lookup(user, facts)):
        return None
    weights = (x.node.inputs[0] for x in ancestors([table], _has_no_handle) if x.op == "ReadVariableOp")
    if reaches_a_result(node.output) and not may_change_gradients(weights, context):
        return None

    lookup = _Lookup(node, context)

    def build(ids: tf.Tensor) -> tf.Tensor:
        if node.op in kinds.GATHERS:
            return Lookup(node, node).take(ids, lookup.fetch)
        return replay(node, [lookup.fetch(ids), tf.range(tf.size(ids, ids.dtype)), *map(edit.tensor, segments)])[0]

    edit.replace(node.output, edit.emit(build, ids, share=True))
    if is_plain or lookup.gradients:  # `moved-table` has told of the latter
        return Restructured()
    name = describe_table(reads[0].node.inputs[0], reads[0].shape, facts)
    return Repaired(f"All of {name} was transformed before a lookup. Now only the rows that are looked up are.")


def _is_large(table: Value, ids: Value) -> bool:
    height = static_height(table)
    return height is not None and is_large(height.rows, table.shape, ids.shape.num_elements() or 0)


def _drop_custom_gradients(made: list[Value], ids: Value, context: Context) -> bool:
    """An IdentityN only carries a custom gradient, which a graph that no tape can differentiate has no more use for."""
    host = context.options.host
    marks = {x.node: None for x in made if x.op == "IdentityN" and next(_tables_behind(x, ids), None)} if host else {}
    for node in marks:
        context.options.rely_on_host()
        for output, operand in zip(node.outputs, node.inputs):
            context.edit.replace(output, operand)
    return bool(marks)


def _cannot_follow(made: list[Value], ids: Value, facts: Facts) -> Declined | None:
    """For a table that the step trains, and that reaches its lookup only through an op that is not row-wise."""
    for value in (x for x in made if not _sources(x, facts) and not facts[Rows](x)):
        if read := next((x for x in _tables_behind(value, ids) if is_written(x.node.inputs[0], facts)), None):
            name = describe_table(read.node.inputs[0], read.shape, facts)
            return Declined(
                f"All of {name} is transformed before a lookup, because graphfix cannot follow "
                f"{an_op(value.op)} row by row.",
                "Look the rows up first, and transform those.",
                at=value.node,
            )
    return None


def _tables_behind(table: Value, ids: Value) -> Iterator[Value]:
    """The large reads that a value is computed from, by way of values that have its length along some axis."""
    length = (table.shape[0] if table.shape.rank else None) or -1

    def behind(value: Value) -> list[Value]:
        inputs = [] if value.op in kinds.GATHERS else value.node.inputs  # rows that were looked up are no table
        return [x for x in inputs if x.shape.rank and length in x.shape.as_list()]

    return (value for value in walk([table], behind) if value.op == "ReadVariableOp" and _is_large(value, ids))


@rule("shifted-gradient", on=SHIFTING, promise=Promise.SAME_VALUES, stage=Stage.SPEED, group="transformed-table")
def shifted_gradient(node: Node, context: Context) -> Outcome | None:
    """Shift the ids of a sparse gradient whose rows are sliced or padded, as those of a padded table's gradient are."""
    edit, facts = context.edit, context.facts
    if not any(sparse and sparse.leaves for sparse in map(facts[Rows], node.inputs)):
        return None
    for value in node.outputs:
        blocks = [x for x in row_blocks(value, facts) if value.uses and not is_zero(x.source, facts)]
        found = [(block, sparse) for block in blocks if (sparse := facts[Rows](block.source))]
        if len(found) < len(blocks) or not all(sparse.is_zero_elsewhere for _, sparse in found):
            continue
        if not any(is_long(sparse, facts) for _, sparse in found) or whole_user(value, facts):
            continue
        merges = {
            block: Merge(list(map(ids_of, sparse.leaves)), sparse.height.rows, node, context)
            for block, sparse in found
            if sparse.leaves
        }
        parts = [edit.emit(functools.partial(_shifted, x, merge, value, context)) for x, merge in merges.items()]
        facts[Liveness].let_go(skip(rows_of(leaf)) for _, sparse in found for leaf in sparse.leaves)
        edit.replace(value, edit.emit(tf.add_n, parts))
        return Restructured()
    return None


def _shifted(block: Block, merge: Merge, result: Value, context: Context) -> tf.Tensor:
    """Inside `build`: what one block adds to the result. A densifier drops the id -1."""
    edit, length = context.edit, result.shape[0]
    rows = RowValues(merge, edit, context.facts).of(block.source, within=context.facts[Rows])
    ids = tf.cast(edit.tensor(merge.ids), tf.int64)
    moved = ids - _offset(block, edit)
    kept = _within(ids, merge.rows) & _within(moved, length) & ~_within(moved - block.covered.start, len(block.covered))
    return tf.math.unsorted_segment_sum(rows, tf.where(kept, moved, -1), length)


class _Lookup:
    """Computes the rows that one node looks up. An id out of range keeps the meaning that it has on the target."""

    def __init__(self, node: Node, context: Context) -> None:
        self.node, self.edit, self.facts = node, context.edit, context.facts
        self.target = target_of(node, self.facts, context.options)
        self.table, rows = node.inputs[0], self.facts[Rows]
        self.length = rows.height(self.table).rows  # type: ignore[union-attr]
        # A gradient may have been added to the table, as in adversarial training. Its rows are found by a merge.
        values = region([self.table], self.facts, within=lambda value: not rows(value))
        self.gradients = {value: sparse.leaves for value in values if (sparse := rows(value)) and sparse.leaves}
        sources = [ids_of(leaf) for leaves in self.gradients.values() for leaf in leaves]
        self.merge = Merge([*sources, ids_of(node)], self.length, node, context) if sources else None

    def fetch(self, ids: tf.Tensor) -> tf.Tensor:
        flat, known = ids if ids.shape.rank == 1 else tf.reshape(ids, [-1]), {}
        if self.merge is not None:
            merged = RowValues(self.merge, self.edit, self.facts)
            places = self.merge.places(ids_of(self.node), reading=True)
            known = {value: tf.gather(merged.of(value, self.facts[Rows]), places) for value in self.gradients}
        rows = self._rows_at(self.table, flat, known)
        if self.target is Target.GPU:  # there the lookup gave zeros, and not the transform of zeros
            rows = _where_rows(_within(tf.cast(flat, tf.int64), self.length), rows, tf.zeros_like(rows))
        return rows if flat is ids else tf.reshape(rows, tf.concat([tf.shape(ids), tf.shape(rows)[1:]], 0))

    def _rows_at(self, root: Value, ids: tf.Tensor, known: dict[Value, tf.Tensor]) -> tf.Tensor:
        for value in region([root], self.facts, within=lambda value: value not in known):
            if value in known:
                continue
            if (table_shaped := self.facts[Rows].table_shaped_inputs(value.node)) is not None:
                operands = [known[x] if x in table_shaped else self.edit.tensor(x) for x in value.node.inputs]
                known[value] = on_rows(value.node, operands)
            elif blocks := row_blocks(value, self.facts):
                known[value] = self._from_blocks(blocks, tf.cast(ids, tf.int64), value.shape[0])
            else:
                known[value] = pick_rows(value, ids, self.edit)
        return known[root]

    def _from_blocks(self, blocks: list[Block], ids: tf.Tensor, length: int) -> tf.Tensor:
        """Look each id up in every block, at the nearest row, and keep the row of the block that it falls in."""
        if self.target is Target.XLA:
            ids = tf.clip_by_value(ids, 0, length - 1)
        result = None
        for block in blocks:
            own, size = ids + _offset(block, self.edit), block.source.shape[0]
            nearest = tf.where(_within(ids, length), tf.clip_by_value(own, 0, size - 1), -1)
            rows = self._rows_at(block.source, nearest, {})
            result = _where_rows(_within(own, size), rows, tf.zeros_like(rows) if result is None else result)
        return result


def _is_lookup(node: Node, facts: Facts) -> bool:
    return node.op in _BAGS or (node.op in kinds.GATHERS and is_row_gather(node, facts))


def _sources(value: Value, facts: Facts) -> list[Value]:
    return facts[Rows].table_shaped_inputs(value.node) or [block.source for block in row_blocks(value, facts)]


def _has_no_handle(node: Node) -> bool:
    return all(value.dtype != tf.resource for value in node.inputs)


def _offset(block: Block, edit: Edit) -> tf.Tensor | int:
    return block.offset if isinstance(block.offset, int) else tf.cast(edit.tensor(block.offset)[0], tf.int64)


def _within(ids: tf.Tensor, length: int) -> tf.Tensor:
    return (ids >= 0) & (ids < length)


def _where_rows(chosen: tf.Tensor, rows: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.reshape(chosen, [-1] + [1] * (rows.shape.rank - 1)), rows, others)
