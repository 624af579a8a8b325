"""Merges repeated ids, so that each touched row is computed once."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.kernels import Target, target_of
from graphfix._engine.rules import Context
from graphfix._ir.edit import Edit
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import IDENTITIES, IFS, WHILES

_SAME_ELEMENTS = IDENTITIES | {"Reshape", "ExpandDims", "Squeeze"}


@dataclass(frozen=True)
class Ids:
    """Row numbers, in any shape: a tensor itself, or the first of the coordinates along its last axis."""

    value: Value
    coordinates: bool = False

    def flat(self, edit: Edit) -> tf.Tensor:
        ids = edit.tensor(self.value)
        return tf.reshape(ids[..., 0] if self.coordinates else ids, [-1])


def ids_of(node: Node) -> Ids:
    """The ids that a densifier, a scatter or a gather is given."""
    if node.op == "ScatterNd":
        return Ids(node.inputs[0], coordinates=True)
    return Ids(node.inputs[1], coordinates=node.op.endswith(("GatherNd", "TensorScatterAdd")))


def pieces(ids: Ids, facts: Facts) -> list[Ids]:
    """The tensors that, flattened and joined, give these ids. A lookup and its gradient come down to the same ones."""
    found, pending = [], [ids.value]
    while pending:
        value = pending.pop()
        node = value.node
        if node.op == ARG and _enclosing_if(node.graph, facts) and (outer := facts.sites.passed(value)):
            pending.append(outer)
        elif ids.coordinates:
            found.append(Ids(value, coordinates=True))
        elif node.op in _SAME_ELEMENTS or (node.op == "Cast" and _widens(node)):
            pending.append(node.inputs[0])
        elif node.op == "ConcatV2" and (axis := facts[Constants](node.inputs[-1])) is not None and axis == 0:
            pending.extend(reversed(node.inputs[:-1]))
        elif node.op in IFS and (outer := facts.source(value)) is not None:
            pending.append(outer)
        else:
            found.append(Ids(value))
    return found


def _widens(cast: Node) -> bool:
    return cast.inputs[0].dtype in (tf.int32, cast.output.dtype) and cast.output.dtype in (tf.int32, tf.int64)


def _enclosing_if(graph: Graph, facts: Facts) -> Node | None:
    site = facts.sites.only(graph)
    return site if site is not None and site.op in IFS else None


def is_looked_up(leaf: Node, facts: Facts) -> bool:
    """Whether a gather takes all of a densifier's ids, and so fails first on a negative one."""

    def is_gathered(piece: Ids) -> bool:
        aliases = [piece.value]
        for alias in aliases:
            if any(user.op in ("GatherV2", "ResourceGather") and index == 1 for user, index in alias.uses):
                return True
            aliases += [user.output for user, index in alias.uses if user.op in _SAME_ELEMENTS and index == 0]
        return False

    return all(map(is_gathered, pieces(ids_of(leaf), facts)))


def batch_size(sources: Iterable[Ids], facts: Facts) -> int:
    """How many ids there are, counting unknown sizes as none."""
    distinct = {piece for ids in sources for piece in pieces(ids, facts)}
    shapes = [piece.value.shape[:-1] if piece.coordinates else piece.value.shape for piece in distinct]
    return sum(shape.num_elements() or 0 for shape in shapes)


class Merge:
    """The distinct ids of some sources, and the place among them of each id.

    XLA needs static shapes, so there `ids` is padded with the number of rows, which a scatter ignores.
    Equal merges come out as equal nodes, which `Edit.share` then makes one.
    """

    def __init__(self, sources: Sequence[Ids], rows: int, like: Node, context: Context) -> None:
        edit, facts = context.edit, context.facts
        self.edit, self.facts, self.rows = edit, facts, rows
        self.target = target_of(like, facts, context.options)
        self.padded = self.target is Target.XLA
        self.pieces = list(dict.fromkeys(piece for ids in sources for piece in pieces(ids, facts)))
        homes = {piece.value.node.graph for piece in self.pieces}
        while like.graph not in homes and (site := _enclosing_if(like.graph, facts)):
            like = site
        self.graph = like.graph
        self.ids, self.count, places, clamped = edit.emit(self._build, like=like, share=True)
        self._places = dict(zip(self.pieces, places))
        self._clamped = dict(zip(self.pieces, clamped))

    def covers(self, ids: Ids) -> bool:
        return all(piece in self._places for piece in pieces(ids, self.facts))

    def places(self, ids: Ids, reading: bool = False) -> tf.Tensor:
        """Inside `build`: flat places. An id out of range gets -1, or for `reading` under XLA the nearest row's."""
        known = self._clamped if reading else self._places
        parts = [self.edit.tensor(known[piece]) for piece in pieces(ids, self.facts)]
        return parts[0] if len(parts) == 1 else tf.concat(parts, 0)

    def indices(self, ids: Ids, reading: bool = False) -> tf.Tensor:
        """Inside `build`: the ids in their own shape, with each row number replaced by its place."""
        original, places = self.edit.tensor(ids.value), self.places(ids, reading)
        if not ids.coordinates:
            return tf.reshape(places, tf.shape(original))
        first = tf.reshape(tf.cast(places, original.dtype), tf.shape(original[..., :1]))
        return tf.concat([first, original[..., 1:]], -1)

    def _build(self) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor], list[tf.Tensor]]:
        parts = [piece.flat(self.edit) for piece in self.pieces]
        wide = self.target is Target.GPU  # a GPU does int32 arithmetic on the host
        narrow = not wide and self.rows < 2**31 - 1 and all(part.dtype == tf.int32 for part in parts)
        parts = [tf.cast(part, tf.int32 if narrow else tf.int64) for part in parts]
        ids = parts[0] if len(parts) == 1 else tf.concat(parts, 0)
        if self.padded:
            in_loop = any(site.op in WHILES for site in self.facts.sites.enclosing(self.graph))
            running_sum = _sum_by_doubling if in_loop and ids.shape[0] is None else tf.cumsum
            distinct, places = _unique_padded(tf.clip_by_value(ids, 0, self.rows - 1), self.rows, running_sum)
        else:
            distinct, places = tf.unique(tf.maximum(ids, 0), tf.int64 if wide else tf.int32)
        valid = tf.where((ids >= 0) & (ids < self.rows), places, tf.constant(-1, places.dtype))

        def split(joined: tf.Tensor) -> list[tf.Tensor]:
            if len(parts) == 1:
                return [joined]
            sizes = [tf.size(part) if part.shape[0] is None else part.shape[0] for part in parts]
            starts = itertools.accumulate(sizes[:-1], initial=0)  # a GPU has no int64 kernel for tf.split
            return [tf.slice(joined, [start], [size]) for start, size in zip(starts, sizes)]

        return distinct, tf.size(distinct), split(valid), split(places if self.padded else valid)


def _sum_by_doubling(counts: tf.Tensor) -> tf.Tensor:
    """A running sum. XLA aborts the process on `cumsum` in a loop, if the length comes from data outside it."""
    size = tf.size(counts)

    def add_earlier(reach: tf.Tensor, sums: tf.Tensor) -> list[tf.Tensor]:
        earlier = tf.range(size) - reach
        return [2 * reach, sums + tf.where(earlier >= 0, tf.gather(sums, tf.maximum(earlier, 0)), 0)]

    return tf.while_loop(lambda reach, _: reach < size, add_earlier, [1, counts])[1]


def _unique_padded(ids: tf.Tensor, rows: int, running_sum: Callable[..., tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    size = tf.size(ids)
    descending, order = tf.math.top_k(ids, size)
    before = tf.concat([tf.constant([rows], ids.dtype), descending], 0)[:-1]
    rank = running_sum(tf.cast(descending != before, tf.int32)) - 1
    padding = tf.fill([tf.minimum(size, min(rows, 2**31 - 1))], tf.constant(rows, ids.dtype))
    distinct = tf.tensor_scatter_nd_update(padding, rank[:, None], descending)
    return distinct, tf.tensor_scatter_nd_update(rank, order[:, None], rank)


def sum_at_first_occurrence(values: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Rows for the same ids, with each id's sum at its first occurrence and zeros at its repeats."""
    size, groups = tf.size(ids), tf.unique(ids).idx
    first = tf.gather(tf.math.unsorted_segment_min(tf.range(size), groups, size), groups)
    summed = tf.math.unsorted_segment_sum(values, first, size)
    summed.set_shape(values.shape)
    return summed
