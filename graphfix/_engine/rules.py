"""What a rule is, and what it can answer."""

import enum
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from graphfix._analysis.base import Facts
from graphfix._engine.options import Options
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node
from graphfix._log.remarks import ERROR, GUARD, TableRecord

# A name scope for ops that only spell a finished repair in another way. They are offered to no rule, which would take
# them for the fault again when a repaired file is rewritten.
FINAL = "final"


def is_final(node: Node) -> bool:
    return node.name.startswith(f"graphfix/{FINAL}/")


class Promise(enum.Enum):
    SAME_VALUES = "same values, up to rounding"
    KEEPS_FINITE_VALUES = "finite values are kept"
    WAS_AN_ERROR = "was an error before"
    DENSE_RESULT = "gives the dense result"
    CHANGES_TRAINING = "changes training, on request"
    ONLY_WARNS = "changes nothing"


class Stage(enum.IntEnum):
    """The rules of one stage run until they settle, and are not run again for what a later stage changes."""

    MEANING = enum.auto()  # what the step computes
    SPEED = enum.auto()  # the same results for less work
    TARGET = enum.auto()  # what a device needs, which would hide facts from the others


@dataclass(frozen=True)
class Outcome:
    """`at` is the node whose source line the remark points at; by default, the node that the rule was given."""

    kind: ClassVar[str]
    message: str
    advice: str = ""
    at: Node | None = None
    skips: Callable[[], int] | None = None  # for a guard: reads how many steps it has dropped
    also: tuple["Outcome", ...] = ()  # for a repair: more remarks, which stay in the log as long as it does
    rule: str | None = None  # the name to log it under, where the rule acts for a `named_repair`
    table: TableRecord | None = None  # for the log's summary of tables; its line, if known, comes before `at`


class Repaired(Outcome):
    """Keep the edit, and log it."""

    kind = "repaired"


@dataclass(frozen=True)
class Restructured(Repaired):
    """Keep an edit that has no remark of its own, such as inlining a call, and work all facts out again."""

    message: str = field(default="", init=False)


class Declined(Outcome):
    """The fault was recognised, but a repair could not be shown to be safe."""

    kind = "declined"


class Warned(Outcome):
    kind = "warning"


class Decline(Exception):
    """Raised from deep inside a rule, to the same effect as returning Declined."""

    def __init__(self, message: str, advice: str = "", at: Node | None = None) -> None:
        super().__init__(message)
        self.outcome = Declined(message, advice, at)


@dataclass
class Context:
    """What a rule works with."""

    edit: Edit
    facts: Facts
    options: Options

    def look_again(self) -> None:
        """For a rule that edits in stages, and needs facts about the graph as the last stage left it."""
        self.edit.sweep()
        self.facts.forget()


Apply = Callable[[Node, Context], Outcome | None]


@dataclass(frozen=True)
class Rule:
    name: str
    promise: Promise
    summary: str
    apply: Apply = field(repr=False)
    ops: frozenset[str] | None = None  # None: every node. The op SINK gives one visit to each graph.
    group: str | None = None  # another name by which `disable` can leave it out
    stage: Stage = Stage.MEANING
    users_first: bool = False  # it is offered each node before the nodes that compute its inputs
    runs_last: bool = False  # it runs only once the earlier rules of its stage find nothing more to do

    @property
    def effect(self) -> str:
        """What the user will notice of its repairs."""
        return {Promise.WAS_AN_ERROR: ERROR, Promise.KEEPS_FINITE_VALUES: GUARD}.get(self.promise, "")

    @property
    def names(self) -> set[str]:
        return {self.name, self.group or self.name}


def named_repair(
    name: str, summary: str, *, promise: Promise, group: str | None = None, stage: Stage = Stage.MEANING
) -> Rule:
    """A name that users can list and disable, for work that a shim, an analysis or another rule does.

    Whoever does the work asks `facts.is_on(name)`; a shim gives the name as its `rule`.
    """
    return Rule(name, promise, summary, lambda node, context: None, frozenset(), group, stage)


def rule(
    name: str,
    *,
    on: Iterable[str] | None,
    promise: Promise,
    group: str | None = None,
    stage: Stage = Stage.MEANING,
    users_first: bool = False,
) -> Callable[[Apply], Rule]:
    """Make a rule of a function. The first paragraph of its docstring is shown to users."""

    def make(apply: Apply) -> Rule:
        summary = " ".join((inspect.getdoc(apply) or "").split("\n\n")[0].split())
        ops = None if on is None else frozenset([on] if isinstance(on, str) else on)
        return Rule(name, promise, summary, apply, ops, group, stage, users_first)

    return make
