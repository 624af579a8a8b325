"""The frame of an analysis: one transfer function, memoized, with no Python recursion."""

from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from graphfix._ir.calls import CallSites, bodies, operands
from graphfix._ir.graph import ARG, Module, Value
from graphfix._ir.ops import CALLS, IDENTITIES, IFS, is_reference, skip

Fact = TypeVar("Fact")
Kind = TypeVar("Kind")


class Facts:
    """The analyses of one module. The driver makes a new one for each sweep of a rule."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._made: dict[Any, Any] = {}
        self.sites = CallSites(module)

    def __getitem__(self, kind: Callable[["Facts"], Kind]) -> Kind:
        if kind not in self._made:
            self._made[kind] = kind(self)
        return self._made[kind]

    def forget(self) -> None:
        """Drop what was worked out, after a change that does not keep values as they were."""
        self._made.clear()

    def source(self, value: Value) -> Value | None:
        """The value that this one merely passes on: through an identity, into a function or out of a call."""
        node = value.node
        if node.op in IDENTITIES:
            return None if is_reference(node.inputs[0]) else node.inputs[0]
        if node.op == "IdentityN":
            return node.inputs[value.index]
        if node.op == ARG:
            return self.sites.passed(value)
        if node.op in CALLS and (called := bodies(node)) and self.sites.only(called[0]) is node:
            return called[0].results[value.index]
        if node.op in IFS and (branches := bodies(node)):
            passed = [(body.args, skip(body.results[value.index], ["Identity"]).node) for body in branches]
            chosen = {operands(node)[args.index(result)] if result.op == ARG else None for args, result in passed}
            return chosen.pop() if len(chosen) == 1 else None
        return None

    def root(self, value: Value) -> Value:
        """The end of the chain of sources."""
        seen = {value}
        while (source := self.source(value)) is not None and source not in seen:
            seen.add(value := source)
        return value


class Analysis(Generic[Fact]):
    """Subclasses write `transfer` as a generator: `fact = yield other_value` asks about another value."""

    unknown: Fact

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._known: dict[Value, Fact] = {}

    def transfer(self, value: Value) -> Generator[Value, Fact, Fact]:
        raise NotImplementedError

    def __call__(self, value: Value) -> Fact:
        known = self._known
        if value in known:
            return known[value]
        known[value] = self.unknown  # what a cycle sees
        stack = [(value, self.transfer(value))]
        answer: Any = None
        while stack:
            current, steps = stack[-1]
            try:
                wanted = steps.send(answer)
            except StopIteration as done:
                answer = known[current] = done.value
                stack.pop()
                continue
            if wanted in known:
                answer = known[wanted]
            else:
                known[wanted], answer = self.unknown, None
                stack.append((wanted, self.transfer(wanted)))
        return known[value]
