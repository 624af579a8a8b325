"""The TensorFlow that an elementwise conditional turns into."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from graphfix._errors import GraphfixError
from graphfix._source import Line
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.guards import Guard
from graphfix.passes.conditionals.plan import Alignment, Reading


def line_up(
    selector: tf.Tensor, values: Sequence[tf.Tensor], alignment: Alignment, line: Line | None
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The selector and the values, with the axes of size 1 that make them broadcast as the plan reads them."""
    leaders = [value for branch, value in enumerate(values) if branch not in alignment.followers]

    def lined_up(tensor: tf.Tensor) -> tf.Tensor:
        if alignment.reading is Reading.WHEN_RUN:
            tensor = tf.reshape(tensor, _shape_when_run(tensor, leaders, line))
            tensor.set_shape([None] * alignment.rank if alignment.rank and alignment.spare else None)
        for _ in range(alignment.spare if alignment.reading is Reading.LEADING else 0):
            tensor = tf.expand_dims(tensor, -1)
        return tensor

    return lined_up(selector), [lined_up(x) if branch in alignment.followers else x for branch, x in enumerate(values)]


def takes(selector: tf.Tensor, branch: int, count: int) -> tf.Tensor:
    """Where a branch is taken. True takes the first of two; an index out of range takes the last, as in Case."""
    if selector.dtype == tf.bool:
        # Grappler would fold `~` into the user's comparison, and a NaN would then take neither branch.
        return tf.equal(selector, False) if branch else selector
    return tf.equal(selector, branch) if branch < count - 1 else (selector < 0) | (selector >= branch)


def select(selector: tf.Tensor, values: Sequence[tf.Tensor]) -> tf.Tensor:
    """Each element from its own branch, for a selector that is lined up."""
    result = values[-1]
    for branch in reversed(range(len(values) - 1 or 1)):
        result = tf.where(takes(selector, branch, len(values)), values[branch], result)
    if result.shape.rank is not None:
        return result
    own = functools.reduce(tf.broadcast_static_shape, (value.shape for value in values))
    return tf.ensure_shape(result, own) if own.rank else result  # what follows may rely on the branches' shape


def guarded(selector: tf.Tensor, operand: tf.Tensor, guard: Guard, count: int) -> tf.Tensor:
    taken = takes(selector, guard.branch, count)
    if taken.shape.rank != operand.shape.rank:
        taken = tf.reshape(taken, tf.shape(selector)[: operand.shape.rank])
    return tf.ensure_shape(tf.where(taken, operand, tf.constant(guard.harmless, operand.dtype)), operand.shape)


def own_share(selector: tf.Tensor, upstream: tf.Tensor, values: Sequence[tf.Tensor], branch: int) -> tf.Tensor:
    """The gradient of `select` for one of its values."""
    value = values[branch]
    share = tf.where(takes(selector, branch, len(values)), upstream, tf.zeros([], upstream.dtype))
    if value.shape.is_fully_defined() and value.shape == share.shape:
        return share
    if not value.shape.is_fully_defined() or share.shape.rank is None:
        # With one element, the upstream gradient may have the shape of another branch, and a smaller one.
        share = tf.broadcast_to(share, tf.broadcast_dynamic_shape(tf.shape(share), tf.shape(value)))
    axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(value), s1=tf.shape(share))
    return tf.reshape(tf.reduce_sum(share, axes), tf.shape(value))


def only_element(selector: tf.Tensor, error: GraphfixError | None = None) -> tf.Tensor:
    """The selector as a scalar. Given an error, a run with any other number of elements stops with its text."""
    if error is not None:
        shape = _checked(tf.equal(tf.size(selector), 1), tf.constant([1]), error, "must_have_one_element")
        selector = tf.reshape(selector, shape, name="graphfix_condition_must_have_one_element")
    return tf.reduce_all(selector) if selector.dtype == tf.bool else tf.reduce_max(selector)


def take_one(
    selector: tf.Tensor, branches: Sequence[Callable[[], list[tf.Tensor]]], shapes: Sequence[Sequence[tf.TensorShape]]
) -> list[tf.Tensor]:
    """An ordinary conditional, for a selector of one element. `shapes` has each result's shape in each branch."""
    scalar, functions = only_element(selector), [functools.partial(_for_any, branches[0], shapes), *branches[1:]]
    return tf.nest.flatten(
        tf.cond(scalar, *functions) if scalar.dtype == tf.bool else tf.switch_case(scalar, functions)
    )


def by_size(
    selector: tf.Tensor,
    with_one: Callable[[], list[tf.Tensor]],
    with_many: Callable[[], list[tf.Tensor]],
    shapes_at_one: Sequence[Sequence[tf.TensorShape]],
) -> list[tf.Tensor]:
    """The results of one function or the other, by the number of elements that the selector has when run.

    `shapes_at_one` has, for each result, the other static shapes that `with_one` may give it.
    """
    paths = [functools.partial(_for_any, with_many, shapes_at_one), with_one]
    return tf.nest.flatten(tf.switch_case(1 - path_index(selector), paths))


def _for_any(branch: Callable[[], list[tf.Tensor]], shapes: Sequence[Sequence[tf.TensorShape]]) -> list[tf.Tensor]:
    """Once it is differentiated, a conditional takes on the static shapes of its first branch. Make those cover all."""
    results = []
    for result, others in zip(branch(), shapes):
        general = functools.reduce(tf.TensorShape.most_specific_compatible_shape, others, result.shape)
        is_covered = general.is_subtype_of(result.shape)
        results.append(result if is_covered else tf.compat.v1.placeholder_with_default(result, general))
    return results


def narrow(selector: tf.Tensor, selected: tf.Tensor, values: Sequence[tf.Tensor]) -> tf.Tensor:
    """What `select` gave; but where one element has broadcast its branch's value, that value in its own shape.

    TFLite has no Case, and XLA needs one shape from both sides of an If. So with more elements each side is `selected`.
    """
    is_one, full = tf.equal(tf.size(selector), 1), tf.raw_ops.Shape(input=selected)

    def corner(value: tf.Tensor) -> tf.Tensor:
        missing = tf.size(full) - tf.rank(value)
        sizes = tf.where(is_one, tf.concat([tf.ones([missing], tf.int32), tf.shape(value)], 0), full)
        return tf.reshape(tf.slice(selected, 0 * full, sizes), sizes[missing * tf.cast(is_one, tf.int32) :])

    result = corner(values[-1])
    if not all(value.shape.is_fully_defined() and value.shape == values[0].shape for value in values):
        for branch in reversed(range(len(values) - 1)):
            sides = (functools.partial(tf.identity, side) for side in (corner(values[branch]), result))
            result = tf.cond(takes(only_element(selector), branch, len(values)), *sides)
    shapes = [selected.shape, *(value.shape for value in values)]
    result.set_shape(functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes))
    return result


def shaped_like(value: tf.Tensor, like: tf.Tensor, error: GraphfixError) -> tf.Tensor:
    """The value with the static shape of `like`. A run in which it has outgrown that stops with the error's text."""
    shape = like.shape
    fits = tf.equal(tf.size(value), 1) if shape.num_elements() == 1 else tf.rank(value) <= shape.rank
    one = _checked(fits, tf.constant([1]), error, "must_have_one_element")
    with tf.control_dependencies([one]):
        if shape.num_elements() == 1:
            first = tf.reshape(value, [-1])[: one[0]]  # Grappler would let a plain reshape fail before the check
            return tf.reshape(first, shape)
        missing = tf.shape(like)[: shape.rank - tf.rank(value)]  # as where one element took a scalar branch
        return tf.ensure_shape(tf.broadcast_to(value, tf.concat([missing, tf.shape(value)], 0)), shape)


def path_index(selector: tf.Tensor) -> tf.Tensor:
    """0 for one element, otherwise 1. Given this, XLA compiles only that branch of a Case, unlike those of an If."""
    return tf.cast(tf.not_equal(tf.size(selector), 1), tf.int32)


def _shape_when_run(selector: tf.Tensor, values: Sequence[tf.Tensor], line: Line | None) -> tf.Tensor:
    own, full = tf.shape(selector), functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, values))
    spare = tf.size(full) - tf.size(own)
    ones = tf.ones([tf.maximum(spare, 0)], tf.int32)
    full = tf.concat([tf.ones([tf.maximum(-spare, 0)], tf.int32), full], 0)
    leading, trailing = tf.concat([own, ones], 0), tf.concat([ones, own], 0)
    leads, trails = (tf.reduce_all(tf.equal(shape, 1) | tf.equal(shape, full)) for shape in (leading, trailing))
    clear = ~(leads & trails) | tf.reduce_all(tf.equal(leading, trailing)) | tf.equal(tf.size(selector), 0)
    name = "fits_both_leading_and_trailing_axes"
    return _checked(clear, tf.where(leads, leading, trailing), wording.ambiguous().error(line), name)


def _checked(holds: tf.Tensor, shape: tf.Tensor, error: GraphfixError, name: str) -> tf.Tensor:
    """XLA drops an Assert, so a failed check also spoils the shape, in an op whose name says why."""
    with tf.control_dependencies([tf.Assert(holds, [str(error)])]):
        zeros = tf.zeros([tf.where(holds, 1, -1)], tf.int32, name=f"graphfix_predicate_{name}")
        return shape + zeros
