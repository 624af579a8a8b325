"""Merges repeated ids, so that each touched row is computed once."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.liveness import Liveness
from graphfix._engine.options import Options
from graphfix._engine.rules import Context
from graphfix._ir.edit import Edit
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import CALLS, IDENTITIES, IFS
from graphfix._ir.paths import walk
from graphfix._tf import private
from graphfix.passes.sparse.runtime import xla

LOOKED_UP = "_graphfix_looked_up"  # an attribute of a merge whose ids are in range, and may come out in any order
_SAME_ELEMENTS = IDENTITIES | {"Reshape", "ExpandDims", "Squeeze"}
_GATHERS = ("GatherV2", "ResourceGather")
_POWERS = 2 ** np.arange(6, 31, dtype=np.int32)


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
    return all(_is_gathered(piece, facts) for piece in pieces(ids_of(leaf), facts))


def _is_gathered(piece: Ids, facts: Facts) -> bool:
    def same_ids(value: Value) -> list[Value]:
        return [user.output for user, index in value.uses if user.op in _SAME_ELEMENTS and index == 0]

    uses = (use for alias in walk([piece.value], same_ids) for use in alias.uses)
    return any(user.op in _GATHERS and index == 1 and facts[Liveness].is_live(user) for user, index in uses)


def merge_place(ids: Iterable[Ids], like: Node, facts: Facts) -> Node:
    """The node beside which these ids are merged: `like`, or a conditional around it if the ids come from outside."""
    homes = {piece.value.node.graph for piece in ids}
    while like.graph not in homes and (site := _enclosing_if(like.graph, facts)):
        like = site
    return like


def compiles_for_gpu(target: Target, options: Options) -> bool:
    """Whether a step that is not compiled hands its merges to XLA, where `Unique` would make the host wait."""
    if target is not Target.GPU or options.host is None or not options.may_compile:
        return False
    return xla.works_on("GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0")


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

    def __init__(
        self, sources: Sequence[Ids], rows: int, like: Node, context: Context, padded: bool | None = None
    ) -> None:
        edit, facts = context.edit, context.facts
        self.edit, self.facts, self.rows = edit, facts, rows
        self.target = target_of(like, facts, context.options)
        compiles = compiles_for_gpu(self.target, context.options) if padded is None else padded
        self.padded = self.target is Target.XLA or compiles
        if self.padded and self.target is not Target.XLA:
            context.options.rely_on_host()
        self.pieces = list(dict.fromkeys(piece for ids in sources for piece in pieces(ids, facts)))
        like = merge_place(self.pieces, like, facts)
        self.graph = like.graph
        self.ids, self.count, places, clamped = edit.emit(self._build, like=like, share=True)
        self._places = dict(zip(self.pieces, places))
        self._clamped = dict(zip(self.pieces, clamped))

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
        if self.target is Target.XLA:
            is_nested = any(site.op not in CALLS for site in self.facts.sites.enclosing(self.graph))
            running_sum = _sum_by_doubling if is_nested and ids.shape[0] is None else tf.cumsum
            distinct, places = _unique_padded(tf.clip_by_value(ids, 0, self.rows - 1), self.rows, running_sum)
            valid = _if_in_range(ids, places, self.rows)
        elif self.padded:
            distinct, valid = _merge_on_gpu(ids, self.rows)
        elif self.target is Target.CPU and all(_is_gathered(piece, self.facts) for piece in self.pieces):
            distinct, valid = tf.unique(ids)  # the lookup refuses an id out of range
            private.set_attr(distinct.op)(LOOKED_UP, _tf.AttrValue(b=True))
        else:
            nonnegative = tf.maximum(ids, 0)
            safe = unable_to_wrap(nonnegative, self.rows) if wide else nonnegative
            distinct, places = tf.unique(safe, tf.int64 if wide else tf.int32)
            valid = _if_in_range(ids, places, self.rows)

        def split(joined: tf.Tensor) -> list[tf.Tensor]:
            if len(parts) == 1:
                return [joined]
            sizes = [tf.size(part) if part.shape[0] is None else part.shape[0] for part in parts]
            starts = itertools.accumulate(sizes[:-1], initial=0)  # a GPU has no int64 kernel for tf.split
            return [tf.slice(joined, [start], [size]) for start, size in zip(starts, sizes)]

        by_piece = split(valid)
        return distinct, tf.size(distinct), by_piece, split(places) if self.target is Target.XLA else by_piece


def unable_to_wrap(ids: tf.Tensor, rows: int | None) -> tf.Tensor:
    """Ids out of range stay so, but just. A GPU's scatter narrows ids to 32 bits, which would make 2**32 + 5 row 5."""
    if ids.dtype != tf.int64:
        return ids
    return tf.maximum(tf.minimum(ids, 2**31 - 1 if rows is None else rows), -1)


def _if_in_range(ids: tf.Tensor, places: tf.Tensor, rows: int) -> tf.Tensor:
    return tf.where((ids >= 0) & (ids < rows), places, tf.constant(-1, places.dtype))


def _merge_on_gpu(ids: tf.Tensor, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """One compiled call. A batch of unknown size is padded to a power of two, which the host knows without waiting."""
    merge = _compiled_merge(rows)
    if ids.shape[0] is not None:
        distinct, places = merge(ids)
        return tf.ensure_shape(distinct, [min(ids.shape[0], rows)]), tf.ensure_shape(places, ids.shape)
    size = tf.size(ids)
    # The modulus makes the gap to a smaller power huge. A GPU runs these int32 ops on the host, but not a select.
    padding = tf.reduce_min((_POWERS - size) % np.int32(2**31 - 1), keepdims=True)
    distinct, places = merge(tf.concat([ids, tf.fill(padding, tf.constant(-1, tf.int64))], 0))
    return distinct, places[:size]


@functools.cache
def _compiled_merge(rows: int) -> Any:
    def graphfix_merge(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Clamped while still 64 bits wide: narrowed first, 2**32 + 5 would become row 5.
        clamped = tf.cast(tf.clip_by_value(ids, 0, rows - 1), tf.int32 if rows < 2**31 - 1 else tf.int64)
        distinct, places = _unique_padded(clamped, rows, tf.cumsum)
        return tf.cast(distinct, tf.int64), _if_in_range(ids, tf.cast(places, tf.int64), rows)

    return xla.traced(graphfix_merge, tf.TensorSpec([None], tf.int64), compiled=True)


def _sum_by_doubling(counts: tf.Tensor) -> tf.Tensor:
    """A running sum. XLA aborts on `cumsum` in a loop or a branch, if the length comes from data outside it."""
    size = tf.size(counts)

    def add_earlier(reach: tf.Tensor, sums: tf.Tensor) -> list[tf.Tensor]:
        earlier = tf.range(size) - reach
        return [2 * reach, sums + tf.where(earlier >= 0, tf.gather(sums, tf.maximum(earlier, 0)), 0)]

    return tf.while_loop(lambda reach, _: reach < size, add_earlier, [1, counts])[1]


def _unique_padded(ids: tf.Tensor, rows: int, running_sum: Callable[..., tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    size = tf.size(ids)
    descending, order = tf.math.top_k(ids, size)
    before = tf.concat([tf.constant([rows], ids.dtype), descending], 0)[:-1]
    rank = running_sum(tf.cast(tf.not_equal(descending, before), tf.int32)) - 1
    padding = tf.fill([tf.minimum(size, min(rows, 2**31 - 1))], tf.constant(rows, ids.dtype))
    # Under op determinism, a GPU runs a scatter that overwrites id by id, but one that takes extremes in parallel.
    distinct = tf.tensor_scatter_nd_min(padding, rank[:, None], descending)
    return distinct, tf.tensor_scatter_nd_max(tf.zeros_like(rank), order[:, None], rank)


def sum_at_first_occurrence(values: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Rows for the same ids, with each id's sum at its first occurrence and zeros at its repeats."""
    size, groups = tf.size(ids), tf.unique(ids).idx
    first = tf.gather(tf.math.unsorted_segment_min(tf.range(size), groups, size), groups)
    summed = tf.math.unsorted_segment_sum(values, first, size)
    summed.set_shape(values.shape)
    return summed
