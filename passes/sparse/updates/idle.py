"""The idle step: what an update does to a row that the batch does not touch, found by putting g = 0 in it."""

from dataclasses import dataclass, field

import numpy as np

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.variables import handle_of
from graphfix._engine.rules import Decline
from graphfix._ir.calls import is_folded_call
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES
from graphfix._source import an_op
from graphfix.passes.sparse.rows.sparsity import REGROUPING, ZERO_AT_ZERO, Rows
from graphfix.passes.sparse.updates.folded import applied_by, assignments, interpret
from graphfix.passes.sparse.updates.obstacles import dense_share
from graphfix.passes.sparse.updates.scalars import Scalar, choose, over, plus, root, times
from graphfix.passes.sparse.updates.updates import Update, uniform_source


@dataclass(frozen=True)
class Slot:
    """A variable's row before the step. With `floor`, it is first raised to `ratio` times that slot, or to 0."""

    index: int
    floor: tuple[int | None, Scalar] | None = None


@dataclass(frozen=True)
class Root:
    slot: Slot


@dataclass(frozen=True)
class Damper:
    """(gain * slot ** inner + 1) ** -outer: the reciprocal of Adam's denominator, up to a factor."""

    slot: Slot
    gain: Scalar
    inner: float
    outer: float


@dataclass(frozen=True)
class Push:
    """A slot times a damper: the move of Adam and its family."""

    slot: Slot
    damper: Damper


@dataclass(frozen=True)
class Bump:
    """(gain * slot + 1) ** 0.5: a root with epsilon inside."""

    slot: Slot
    gain: Scalar


Atom = Slot | Root | Damper | Push | Bump | None  # None stands for the number 1


@dataclass(frozen=True)
class Combination:
    """scale * sum(coefficient * atom). The scale is kept apart so that it cancels out of a denominator."""

    terms: dict[Atom, Scalar] = field(default_factory=dict)
    scale: Scalar = 1.0

    def flat(self) -> dict[Atom, Scalar]:
        scaled = {atom: times(self.scale, coefficient) for atom, coefficient in self.terms.items()}
        return {atom: coefficient for atom, coefficient in scaled.items() if coefficient != 0.0}

    def single(self) -> tuple[Atom, Scalar] | None:
        terms = self.flat()
        return next(iter(terms.items())) if len(terms) == 1 else None


@dataclass(frozen=True)
class Opaque:
    """Not of a known form, because of this node."""

    culprit: Node


Idle = Combination | Opaque
ZERO = Combination()


def _is_zero(idle: Idle) -> bool:
    return isinstance(idle, Combination) and not idle.flat()


def _sum(a: Combination, b: Combination, sign: float = 1.0) -> Combination:
    if _is_zero(b):
        return a
    terms = a.flat()
    for atom, coefficient in b.flat().items():
        terms[atom] = plus(terms.get(atom, 0.0), times(sign, coefficient))
    return Combination(terms)


def _product(a: Combination, b: Combination) -> Combination | None:
    for first, second in ((a, b), (b, a)):
        atom, factor = second.single() or (second, 0.0)
        if atom is None:
            return Combination(first.terms, times(first.scale, factor))
        other, coefficient = first.single() or (None, 0.0)
        if isinstance(atom, Damper) and isinstance(other, Slot):
            return Combination({Push(other, atom): times(coefficient, factor)})
    return None


def _with_epsilon(form: Combination) -> tuple[Atom, Scalar, Scalar] | None:
    """The atom, gain and factor of `factor * (gain * atom + 1)`."""
    terms = {atom: coefficient for atom, coefficient in form.terms.items() if coefficient != 0.0}
    if len(terms) != 2 or None not in terms:
        return None
    epsilon = terms.pop(None)
    ((atom, coefficient),) = terms.items()
    return atom, over(coefficient, epsilon), times(form.scale, epsilon)


def _root(form: Combination) -> Combination | None:
    match form.single(), _with_epsilon(form):
        case (None, factor), _:
            return Combination({None: root(factor)})
        case (Slot() as slot, factor), _:
            return Combination({Root(slot): root(factor)})
        case _, (Slot() as slot, gain, factor):
            return Combination({Bump(slot, gain): root(factor)})
    return None


def _reciprocal(form: Combination | None) -> Combination | None:
    if form is None:
        return None
    match form.single(), _with_epsilon(form):
        case (None, factor), _:
            return Combination({None: over(1.0, factor)})
        case (Bump(slot, gain), factor), _:
            return Combination({Damper(slot, gain, 1.0, 0.5): over(1.0, factor)})
        case _, (Root(slot), gain, factor):
            return Combination({Damper(slot, gain, 0.5, 1.0): over(1.0, factor)})
        case _, (Slot() as slot, gain, factor):
            return Combination({Damper(slot, gain, 1.0, 1.0): over(1.0, factor)})
    return None


def _is_negative(scalar: Scalar) -> bool:
    return isinstance(scalar, float) and scalar < 0


def _maximum(a: Combination, b: Combination, assigned: int | None) -> Combination | None:
    """max(x, c * y) where x is the slot that keeps the result: it acts once, and then x is linear."""
    for own, other in ((a, b), (b, a)):
        slot, factor = own.single() or (None, 0.0)
        if not isinstance(slot, Slot) or slot.floor or slot.index != assigned or _is_negative(factor):
            continue
        floor, coefficient = other.single() or (None, 0.0)
        if _is_zero(other) or (isinstance(floor, Slot) and not floor.floor):
            index = floor.index if isinstance(floor, Slot) else None
            return Combination({Slot(slot.index, (index, over(coefficient, factor))): factor})
    return None


def _written(write: Node, old: Idle, new: Idle) -> Idle:
    if write.op == "AssignVariableOp" or isinstance(new, Opaque):
        return new
    return old if isinstance(old, Opaque) else _sum(old, new, 1.0 if write.op == "AssignAddVariableOp" else -1.0)


class _Interpreter:
    def __init__(self, update: Update, handles: list[Value], facts: Facts) -> None:
        self.update, self.facts = update, facts
        self.start: dict[Value, Idle] = {handle: Combination({Slot(i): 1.0}) for i, handle in enumerate(handles)}
        self.after: dict[Node, dict[Value, Idle]] = {}
        self.known: dict[Value, Idle] = {}
        self.assigned = {value: handles.index(x) for write in update.writes for value, x in assignments(write)}

    def run(self) -> dict[Value, Idle]:
        state, pending = dict(self.start), iter(self.update.values)
        for write in self.update.writes:
            if applied := applied_by(write):
                while applied not in self.known:
                    value = next(pending)
                    self.known[value] = self._transfer(value)
                if is_folded_call(write):
                    interpret(write, state, self.known[applied], self._scalar, self._compute, _written)
                else:
                    state[handle_of(write)] = _written(write, state[handle_of(write)], self.known[applied])
            self.after[write] = dict(state)
        return state

    def _scalar(self, value: Value) -> Idle:
        known = self.facts[Constants](value)
        if known is not None and known.size and (known == known.flat[0]).all():
            return Combination({None: float(known.flat[0])})
        return Combination({None: value}) if value.shape.num_elements() == 1 else Opaque(value.node)

    def _transfer(self, value: Value) -> Idle:
        node = value.node
        if node.op == "ReadVariableOp":
            write = self.update.follows[node]
            return (self.after[write] if write else self.start)[handle_of(node)]
        sparse = self.facts[Rows](value)
        if sparse is not None and sparse.fill is not None:
            return Combination({None: float(sparse.fill)})
        if (source := uniform_source(value)) is not None:
            return self._scalar(source)
        table_shaped = self.facts[Rows].table_shaped_inputs(node)
        if table_shaped is None:
            return Opaque(node)
        return self._compute(node, [self.known[x] if x in table_shaped else self._scalar(x) for x in node.inputs])

    def _compute(self, node: Node, inputs: list[Idle]) -> Idle:
        zero = [_is_zero(idle) for idle in inputs]
        if node.op == "ZerosLike" or (any(zero) and node.op in ("Mul", "MulNoNan")):
            return ZERO
        if zero[0] and (node.op in _KEEP_ZERO or (node.op == "RealDiv" and not zero[1])):
            return ZERO
        if node.op in ("Select", "SelectV2") and all(zero[1:]):
            return ZERO
        forms = [idle for idle in inputs if isinstance(idle, Combination)]
        if len(forms) < len(inputs):
            return next(idle for idle in inputs if isinstance(idle, Opaque))
        return self._apply(node, forms) or Opaque(node)

    def _apply(self, node: Node, forms: list[Combination]) -> Combination | None:
        first, last = forms[0], forms[-1]
        match node.op:
            case op if op in IDENTITIES or (op == "Cast" and node.inputs[0].dtype == node.output.dtype):
                return first
            case "Add" | "AddV2" | "AddN":
                total = ZERO
                for form in forms:
                    total = form if total is ZERO else _sum(total, form)
                return total
            case "Sub":
                return _sum(first, last, -1.0)
            case "Neg":
                return _product(first, Combination({None: -1.0}))
            case "Mul" | "MulNoNan":
                return _product(first, last)
            case "RealDiv":
                return (inverse := _reciprocal(last)) and _product(first, inverse)
            case "Reciprocal" | "Inv":
                return _reciprocal(first)
            case "Sqrt":
                return _root(first)
            case "Rsqrt":
                return _reciprocal(_root(first))
            case "Pow":
                exponent = last.flat().get(None) if last.single() else None
                if isinstance(exponent, float) and exponent > 0 and _is_zero(first):
                    return ZERO
                return _root(first) if exponent == 0.5 else _reciprocal(_root(first)) if exponent == -0.5 else None
            case "Maximum" | "Minimum" if _is_zero(first) and _is_zero(last):
                return ZERO
            case "Maximum":
                return _maximum(first, last, self.assigned.get(node.output))
            case "Select" | "SelectV2" if node.inputs[0].shape.num_elements() == 1:
                chosen, other = forms[1].flat(), last.flat()
                atoms = {**chosen, **other}
                return Combination({a: choose(node.inputs[0], chosen.get(a, 0.0), other.get(a, 0.0)) for a in atoms})
        return None


_KEEP_ZERO = ZERO_AT_ZERO | REGROUPING | {"DivNoNan", "EuclideanNorm", "Max", "Mean", "Sum"}


@dataclass(frozen=True)
class IdleStep:
    """x[i] <- sum(matrix[i, j] * x[j]) + pushes[i] * push, once each slot in `floors` has been raised."""

    size: int
    matrix: dict[tuple[int, int], Scalar]
    push: Push | None
    pushes: dict[int, Scalar]
    floors: dict[int, tuple[int | None, Scalar]]

    def only_decays(self, index: int) -> bool:
        return index not in self.pushes and all(j == index for i, j in self.matrix if i == index)

    def stands_still(self, index: int) -> bool:
        return self.only_decays(index) and self.matrix.get((index, index)) == 1.0 and index not in self.floors

    @property
    def changes_nothing(self) -> bool:
        return all(map(self.stands_still, range(self.size)))


def idle_step(update: Update, handles: list[Value], facts: Facts) -> IdleStep:
    """Raises Decline unless the step has a form that can be caught up."""
    state = _Interpreter(update, handles, facts).run()
    matrix: dict[tuple[int, int], Scalar] = {}
    pushes: dict[int, Scalar] = {}
    slots: set[Slot] = set()
    found: set[Push] = set()
    for index, handle in enumerate(handles):
        idle = state[handle]
        if isinstance(idle, Opaque):
            raise _explain(idle.culprit, update, facts)
        for atom, coefficient in idle.flat().items():
            if isinstance(atom, Slot):
                matrix[index, atom.index] = coefficient
                slots.add(atom)
            elif isinstance(atom, Push):
                pushes[index] = coefficient
                found.add(atom)
                slots.update((atom.slot, atom.damper.slot))
            else:
                raise _no_closed_form("it adds something to every row on every step")
    floors = {slot.index: slot.floor for slot in slots if slot.floor}
    push = next(iter(found), None)
    step = IdleStep(len(handles), matrix, push, pushes, floors)
    decaying = [*floors, *(other for other, _ in floors.values() if other is not None)]
    decaying += [push.slot.index, push.damper.slot.index] if push else []
    if len(found) > 1 or len({slot.index for slot in slots}) < len(slots) or not all(map(step.only_decays, decaying)):
        raise _no_closed_form("its slots feed each other nonlinearly")
    if any(other in floors for other, _ in floors.values()) or not all(
        np.isfinite(c) for c in (*matrix.values(), *pushes.values()) if isinstance(c, float)
    ):
        raise _no_closed_form("its coefficients are not of a known kind")
    if not _has_known_signs(step):
        raise _no_closed_form("a slot that it divides by, or takes a maximum with, may be negative")
    return step


def _has_known_signs(step: IdleStep) -> bool:
    """A negative slot grows as it decays. One under a root cannot be negative, nor can one that is raised to 0."""
    damper = step.push and step.push.damper
    rooted = damper.slot.index if damper and damper.inner * damper.outer == 0.5 else None
    if damper and rooted is None and damper.slot.floor is None:
        return False
    return all(other is None or index == rooted for index, (other, _) in step.floors.items())


def _no_closed_form(reason: str) -> Decline:
    return Decline(
        f"what the update does to an untouched row cannot be caught up later: {reason}",
        'Use an optimizer from the table in docs/optimizers.md, or sparse="lazy" if idle rows may stand still.',
    )


def _explain(culprit: Node, update: Update, facts: Facts) -> Decline:
    if culprit.output in update.values and facts[Rows].table_shaped_inputs(culprit) is None:
        return dense_share(culprit)
    return _no_closed_form(f"it goes through {an_op(culprit.op)}, which is neither linear nor of Adam's form")
