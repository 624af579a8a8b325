"""Rewrites every use of a group of variables so that its idle rows are caught up when they are read."""

import functools
import weakref
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Decline
from graphfix._ir.graph import ARG, Graph, Module, Node, Value
from graphfix._ir.ops import IFS
from graphfix._ir.paths import upstream
from graphfix._runtime import hooks
from graphfix._runtime.census import Census
from graphfix._runtime.deferral import Deferral
from graphfix._runtime.store import Store, Table
from graphfix._source import describe
from graphfix.passes.sparse.merging import Merge, ids_of, pieces
from graphfix.passes.sparse.updates import fusing
from graphfix.passes.sparse.updates.applying import RowsByHandle, apply_to_rows, merge_ids
from graphfix.passes.sparse.updates.idle import IdleStep, idle_step
from graphfix.passes.sparse.updates.planning import coefficients, is_proved_to_fit, plan
from graphfix.passes.sparse.updates.updates import Update, Updates, outside_user
from graphfix.passes.sparse.variables import (
    READS,
    WRITES,
    Lookup,
    Uses,
    gather_in_place,
    handle_of,
    outermost,
    release,
    spread,
    uses_of,
)

_PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})

_censuses: weakref.WeakKeyDictionary[Module, Census] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Site:
    """One update, with its handles in the order of the store."""

    update: Update
    handles: list[Value]
    step: IdleStep


def defer(update: Update, context: Context) -> Deferral:
    facts = context.facts
    roots = [outermost(handle, facts) for handle in update.variables]
    _require_hooks(update, roots, facts)
    users = [user for root in roots for user in spread(root, facts, specialize=True)[1]]
    sites = _sites(users, roots, facts)
    tables = [
        Table(root.node.binding, update.variables[handle].dtype, update.shape(handle))
        for root, handle in zip(roots, update.variables)
    ]
    elements = max(table.shape.num_elements() for table in tables)
    layouts = {plan(site.step, table.dtype, elements, facts) for site in sites for table in tables}
    if len(layouts) != 1:
        raise Decline("the step updates it in more than one way", "Give each optimizer a step of its own.")
    layout = layouts.pop()

    reads = _reads(users, sites, roots, [layout.moves(index) for index in range(layout.size)], facts)
    deferral = hooks.deferral_for(tables, layout, _census(facts.module))
    lookups = {
        lookup: roots.index(outermost(handle_of(lookup.read), facts)) for uses in reads for lookup in uses.lookups
    }
    sharing = [_sharing(site, lookups, users, facts) for site in sites]
    for uses in reads:
        release(uses, context.edit, facts)
    for site, candidates in zip(sites, sharing):
        _rewrite_update(site, candidates, lookups, deferral.store, context)
    for lookup, index in lookups.items():
        if layout.moves(index):
            _catch_up_lookup(lookup, index, deferral.store, context)
        else:
            gather_in_place(lookup, context.edit)
    return deferral


def _census(module: Module) -> Census:
    """The search is slow, so it is made once for all of a step's tables."""
    if module not in _censuses:
        _censuses[module] = Census()
    return _censuses[module]


def _require_hooks(update: Update, roots: list[Value], facts: Facts) -> None:
    if not hooks.are_available():
        raise Decline("this release of TensorFlow lacks a hook that graphfix needs to catch outside reads")
    if any(root.node.graph is not facts.module.main for root in roots):
        raise Decline(
            "it happens in a function that TensorFlow calls by itself, as the body of `for batch in dataset` is",
            "Write `for batch in iter(dataset)`, or loop in Python.",
        )
    census = _census(facts.module)
    known = census.variables
    if any(root.op != ARG or id(root.node.binding) not in known for root in roots) or len(set(roots)) < len(roots):
        raise Decline(
            "its variables are arguments of the step, or not plain variables, so outside reads cannot be caught",
            "Let the step capture its variables instead of taking them as arguments.",
        )
    handles = {id(root.node.binding) for root in roots}
    pipelines = {id(tensor) for handle in handles for tensor in census.pipelines[handle]}
    if handles & census.streamed or any(id(node.binding) in pipelines for node in facts.module.main.args):
        raise Decline(
            "a tf.data pipeline reads it while the step runs, where no flush can run",
            "Run that pipeline only outside training, as with compute_metrics=not training in a retrieval task.",
        )
    if not all(update.shape(handle).is_fully_defined() for handle in update.variables):
        raise Decline("the shape of its rows is not known while tracing")
    for graph in facts.module.graphs():
        for node in graph.nodes.values():
            if node.op in _PYTHON_OPS:
                raise Decline(
                    f"a py_func {describe(node.line)} may read it in the middle of the step, where no flush can run",
                    "Move the Python call out of the step.",
                )


def _sites(users: list[Node], roots: list[Value], facts: Facts) -> list[_Site]:
    sites: list[_Site] = []
    for user in users:
        if user.op in READS or any(user in site.update.writes for site in sites):
            continue
        update = facts[Updates].of(user) if user.op in WRITES else None
        by_root = {outermost(handle, facts): handle for handle in update.variables} if update else {}
        if update is None or update.stale or set(by_root) != set(roots):
            raise Decline(
                f"the step also uses it in another way ({user.op} {describe(user.line)})",
                "Move that use out of the step; from outside, the table always looks current.",
            )
        handles = [by_root[root] for root in roots]
        sites.append(_Site(update, handles, idle_step(update, handles, facts)))
    return sites


def _reads(users: list[Node], sites: list[_Site], roots: list[Value], moves: list[bool], facts: Facts) -> list[Uses]:
    inside = {node for site in sites for node in (*site.update.writes, *(v.node for v in site.update.values))}
    reads = {user: uses_of(user, facts) for user in users if user.op in READS}
    for read, uses in reads.items():
        outsider = outside_user(uses, inside, facts)
        if outsider is not None and moves[roots.index(outermost(handle_of(read), facts))]:
            raise Decline(
                f"the step needs all of its rows at once ({outsider.op} {describe(outsider.line)}), "
                "as a regularizer, tied weights or a norm over the table do",
                "Apply it to the looked-up rows instead, use weight_decay, or move it out of the step.",
            )
    return list(reads.values())


def _sharing(site: _Site, lookups: dict[Lookup, int], users: list[Node], facts: Facts) -> list[Lookup]:
    """The lookups that see the rows which this update starts from, in its graph or around a conditional it is in."""
    writers: dict[Graph, list[Node]] = {}
    for user in users:
        for node in (user, *facts.sites.enclosing(user.graph)) if user.op in WRITES else ():
            writers.setdefault(node.graph, []).append(node)
    position = facts[Updates].position
    found: list[Lookup] = []
    own = site.update.writes
    while True:
        graph = own[0].graph
        earlier = [position(n) for n in writers[graph] if n not in own and position(n) < position(own[0])]
        for lookup in lookups:
            if lookup.read.graph is graph and position(lookup.read) > max(earlier, default=-1):
                first = next((n for n in own if n.op in IFS or handle_of(n) is handle_of(lookup.read)), own[0])
                found += [lookup] if position(lookup.read) < position(first) else []
        outer = facts.sites.only(graph)
        if earlier or outer is None or outer.op not in IFS:
            return found
        own = [outer]


def _rewrite_update(
    site: _Site, candidates: list[Lookup], lookups: dict[Lookup, int], store: Store, context: Context
) -> None:
    edit, layout = context.edit, store.layout
    merge = merge_ids(site.update, context)
    before_merge = upstream([merge.ids.node])
    shared = [
        lookup
        for lookup in candidates
        if lookup in lookups and lookup.read.graph is merge.graph and merge.covers(ids_of(lookup.gather))
    ]
    if any(lookup.read in before_merge for lookup in shared):  # some ids come from looked-up rows
        shared = []
    fused = not merge.padded and fusing.is_worth_fusing(site.update, store.compiles, context.facts)
    fusion = fusing.Fusion(site.update, merge, context) if fused else None
    loaded = _load({lookup: lookups.pop(lookup) for lookup in shared}, merge, fusion, store, context) if shared else {}

    def load(ids: tf.Tensor) -> RowsByHandle:
        rows = {index: edit.tensor(value) for index, value in loaded.items()} or store.current(ids, range(layout.size))
        return {handle: rows[index] for index, handle in enumerate(site.handles)}

    def record(ids: tf.Tensor, state: RowsByHandle) -> None:
        written = {handle_of(write) for write in site.update.writes}
        store.record(ids, {i: state[handle] for i, handle in enumerate(site.handles) if handle in written})
        store.advance(
            coefficients(site.step, edit), check=not is_proved_to_fit(site.step), under_xla=merge.padded or fused
        )

    apply_to_rows(site.update, merge, context, load, record, fusion)


def _load(
    lookups: dict[Lookup, int], merge: Merge, fusion: fusing.Fusion | None, store: Store, context: Context
) -> dict[int, Value]:
    """Catch up the merged rows once, for these lookups and for the update."""
    edit = context.edit
    fixed = [x for x in lookups if fusion and not x.by_coordinates and x.ids.shape.is_fully_defined()]

    def places(lookup: Lookup) -> tf.Tensor:
        return merge.indices(ids_of(lookup.gather), reading=True)

    def build(ids: tf.Tensor) -> tuple[dict[int, tf.Tensor], list[tf.Tensor]]:
        if fusion is None:
            return store.current(ids, range(store.layout.size)), []
        # XLA would let an id out of range pass, so TensorFlow's own gather is shown the extremes first.
        given = dict.fromkeys(piece for lookup in fixed for piece in pieces(ids_of(lookup.gather), context.facts))
        lowest = [tf.cast(tf.minimum(tf.reduce_min(edit.tensor(piece.value)), 0), ids.dtype) for piece in given]
        some_stamps = store.stamps.gather(tf.stack([tf.maximum(tf.reduce_max(ids), 0), *lowest]))

        def catch_up(longer: tf.Tensor) -> tuple[dict[int, tf.Tensor], list[tf.Tensor]]:
            rows = store.each_caught_up(longer, tf.reduce_min(some_stamps))
            return rows, [lookup.finish(_rows_or_zeros(rows[lookups[lookup]], places(lookup))) for lookup in fixed]

        return fusing.compiled(catch_up, edit.tensor(fusion.ids))

    def look_up(lookup: Lookup) -> tf.Tensor:
        take = tf.gather_nd if lookup.by_coordinates else tf.gather
        return lookup.finish(take(edit.tensor(loaded[lookups[lookup]]), places(lookup)))

    reads = [lookup.read for lookup in lookups]
    loaded, results = edit.emit(build, merge.ids, like=next(iter(lookups)).gather, in_place_of=reads)
    done = dict(zip(fixed, results))
    for lookup in lookups:
        rows = done.get(lookup) or edit.emit(functools.partial(look_up, lookup), like=lookup.gather)
        edit.replace(lookup.gather.output, rows)
    return loaded


def _rows_or_zeros(rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """On a GPU, an id out of range is no error and gives zeros."""
    return tf.where((places >= 0)[(..., *[None] * (rows.shape.rank - 1))], tf.gather(rows, places), 0)


def _catch_up_lookup(lookup: Lookup, index: int, store: Store, context: Context) -> None:
    def build(ids: tf.Tensor) -> tf.Tensor:
        return lookup.take(ids, lambda rows: store.current(rows, [index])[index])

    rows = context.edit.emit(build, lookup.ids, like=lookup.gather, in_place_of=[lookup.read])
    context.edit.replace(lookup.gather.output, rows)
