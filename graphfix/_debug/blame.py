"""Follows one NaN or infinity back to where it began, element by element.

There is no table of how ops move elements. An op is run again with some of its bad inputs replaced by 1, and
bisection finds the one that matters. An infinity that the program wrote down, such as a mask's, is `meant`, and so is
any that merely carries it on; a NaN made from it, or a sum over it, is a fault.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._debug.kernels import Kernel
from graphfix._ir.graph import Node

LAST = 2**62  # the time of an event that is blamed only if nothing else is

_SUMS = kinds.SUMS | kinds.SEGMENT_SUMS | kinds.CONTRACTIONS | kinds.CONVOLUTIONS | {"Prod", "L2Loss"}


@dataclass(eq=False)
class Event:
    """One run of an op that gave a fault; or, with `given`, the arrival of one from outside."""

    time: int
    node: Node
    inputs: Sequence["Seen"] = ()
    again: Kernel | None = None  # None if running it twice is not safe
    given: str = ""


@dataclass(eq=False)
class Seen:
    """A tensor, and which of its elements are not finite."""

    tensor: tf.Tensor
    faulty: np.ndarray | None = None
    meant: np.ndarray | None = None
    event: Event | None = None
    port: int = 0
    since: int = 0  # the time of the earliest event behind its faults
    parts: tuple["Seen", ...] = ()  # for a list or an optional: what was put in that is not finite

    @property
    def is_clean(self) -> bool:
        return self.faulty is None and self.meant is None and not self.parts


class Link(NamedTuple):
    seen: Seen
    element: int  # a flat index
    event: Event

    @property
    def number(self) -> float:
        return float(np.real(np.asarray(self.seen.tensor).flat[self.element]))


def _not_finite(tensor: tf.Tensor) -> np.ndarray | None:
    is_inexact = tensor.dtype.is_floating or tensor.dtype.is_complex
    return _some(~np.isfinite(np.asarray(tensor))) if is_inexact else None


def _some(mask: np.ndarray) -> np.ndarray | None:
    return np.asarray(mask) if mask.any() else None


def arrive(tensor: tf.Tensor, event: Event, means_infinity: bool) -> Seen:
    if (bad := _not_finite(tensor)) is None:
        return Seen(tensor)
    meant = np.isinf(np.asarray(tensor)) & means_infinity
    return Seen(tensor, _some(bad & ~meant), _some(meant), event, since=event.time)


def observe(event: Event, outputs: Sequence[tf.Tensor]) -> list[Seen]:
    """Sort what is not finite in an op's outputs into faults and meant infinities."""
    if event.node.op == "Const":  # a written NaN is most often there to pass on another
        return [arrive(outputs[0], Event(LAST, event.node), means_infinity=True)]
    unclean = [seen for seen in event.inputs if not seen.is_clean]
    parts = tuple(dict.fromkeys(part for seen in unclean for part in seen.parts or [seen]))
    since = min((part.since for part in parts if part.faulty is not None), default=event.time)
    results = []
    for port, tensor in enumerate(outputs):
        if tensor.dtype == tf.variant:
            results.append(Seen(tensor, parts=parts))
        elif (bad := _not_finite(tensor)) is None:
            results.append(Seen(tensor))
        elif stored := next((part for seen in unclean for part in seen.parts[::-1] if _same(part, tensor)), None):
            results.append(stored)
        else:
            meant = np.isinf(np.asarray(tensor)) & _carries_meant(event, parts, port)
            results.append(Seen(tensor, _some(bad & ~meant), _some(meant), event, port, since))
    return results


def _same(part: Seen, tensor: tf.Tensor) -> bool:
    return part.tensor.shape == tensor.shape and np.asarray(part.tensor).tobytes() == np.asarray(tensor).tobytes()


def _carries_meant(event: Event, parts: Sequence[Seen], port: int) -> np.ndarray | bool:
    """Where the output would be finite but for meant infinities."""
    if all(part.meant is None for part in parts) or event.node.op in _SUMS or "CrossEntropy" in event.node.op:
        return False
    if event.again is None or any(seen.parts for seen in event.inputs):
        return all(part.faulty is None for part in parts)
    return np.isfinite(np.asarray(event.again([_without(seen, seen.meant) for seen in event.inputs])[port]))


def _without(seen: Seen, elements: np.ndarray | None) -> tf.Tensor:
    if elements is None:
        return seen.tensor
    array = np.array(seen.tensor)
    array[elements] = 1
    return tf.constant(array)


def first_fault(seen: Seen) -> Link:
    """A NaN if there is one, since it may have begun as an infinity, and so explains more."""
    assert seen.faulty is not None and seen.event is not None
    nans = np.isnan(np.asarray(seen.tensor))
    return Link(seen, int(np.argmax(nans if nans.any() else seen.faulty)), seen.event)


def trace_back(seen: Seen, visited: set[Event]) -> list[Link]:
    """The chain from the origin to a faulty tensor. Empty if it runs into a chain that was followed before."""
    chain: list[Link] = []
    link: Link | None = first_fault(seen)
    while link is not None:
        if link.event in visited:
            return []
        visited.add(link.event)
        chain.append(link)
        link = _cause(link)
    return chain[::-1]


def _cause(link: Link) -> Link | None:
    """The faulty input element that spoils this one, or None if the fault begins here."""
    event = link.event
    suspects = [part for seen in event.inputs for part in seen.parts or [seen] if part.faulty is not None]
    suspects = sorted(dict.fromkeys(suspects), key=lambda seen: seen.since)
    if not suspects:
        return None
    again = event.again
    if again is None or any(seen.parts for seen in event.inputs):
        return first_fault(suspects[0])
    faults = {seen: np.flatnonzero(np.asarray(seen.faulty)) for seen in suspects}
    is_nan = np.isnan(link.number)

    def spoilt(kept: dict[Seen, np.ndarray]) -> bool:
        """Whether the element is as bad with only these faults in the inputs."""
        mended = {seen: np.array(seen.faulty) for seen in suspects}
        for seen, elements in kept.items():
            mended[seen].flat[elements] = False
        result = np.asarray(again([_without(seen, mended.get(seen)) for seen in event.inputs])[link.seen.port])
        number = result.flat[link.element]
        return bool(np.isnan(number) if is_nan else not np.isfinite(number))

    if spoilt({}):  # as in inf / 0: the op is at fault too, but is not the first
        aligned = (seen for seen in suspects if seen.tensor.shape == link.seen.tensor.shape)
        return next((Link(s, link.element, s.event) for s in aligned if s.event and link.element in faults[s]), None)
    kept: dict[Seen, np.ndarray] = {}
    for seen in suspects:
        elements = faults[seen]
        if seen is suspects[-1] or spoilt(kept | {seen: elements}):
            break
        kept[seen] = elements
    assert seen.event is not None
    if link.element in elements and spoilt(kept | {seen: np.array([link.element])}):  # most ops are elementwise
        return Link(seen, link.element, seen.event)
    needed = bisect.bisect(range(len(elements) - 1), False, key=lambda n: spoilt(kept | {seen: elements[: n + 1]}))
    return Link(seen, int(elements[needed]), seen.event)
