"""The frame of an analysis: one transfer function, memoized, with no Python recursion."""

from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from graphfix._ir.calls import CallSites, bodies, operands
from graphfix._ir.graph import ARG, Module, Value
from graphfix._ir.ops import CALLS, IDENTITIES, IFS, is_reference, skip

Fact = TypeVar("Fact")
Kind = TypeVar("Kind")


class Facts:
    """The analyses of one module: `facts[Constants]` is that analysis, made on first use.

    Rules never invalidate facts. They are dropped as soon as the module is restructured, and by the driver after
    any repair that may have made them untrue.
    """

    def __init__(self, module: Module, disabled: frozenset[str] = frozenset()) -> None:
        self.module, self._disabled = module, disabled
        self._made: dict[Any, Any] = {}
        self._restructurings = module.restructurings
        self.sites = CallSites(module)

    def __getitem__(self, kind: Callable[["Facts"], Kind]) -> Kind:
        if self._restructurings != self.module.restructurings:
            self.forget()
        if kind not in self._made:
            self._made[kind] = kind(self)
        return self._made[kind]

    def forget(self) -> None:
        """For the driver: drop all that was worked out."""
        self._made.clear()
        self._restructurings = self.module.restructurings

    def is_on(self, name: str) -> bool:
        """Whether the user left this rule's repairs on, for a name that an analysis or another rule acts for."""
        return name not in self._disabled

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
