"""Runs rules over a module until none finds more to do."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from absl import logging

from graphfix._analysis.base import Facts
from graphfix._collector import without_collections
from graphfix._engine.options import Options
from graphfix._engine.rules import (
    Context,
    Decline,
    Declined,
    Outcome,
    Promise,
    Repaired,
    Restructured,
    Rule,
    Stage,
    is_final,
)
from graphfix._errors import GraphfixError
from graphfix._ir.edit import Edit, OverBudget
from graphfix._ir.graph import Graph, Module, Node
from graphfix._ir.paths import REACH, RanOut
from graphfix._log.drawing import draw_edit, draw_place
from graphfix._log.remarks import Remark

_MOST_ROUNDS = 24  # a round peels one level of nesting
# In one stage, a rule may add this many nodes, and this many more for each node that the stage was given or inlined.
_FREE_NODES, _NODES_FOR_EACH = 2000, 30

_Result = tuple[Remark | None, bool]  # what to log, and whether it came with an edit that was kept


@without_collections()
def run(module: Module, rules: Sequence[Rule], options: Options) -> list[Remark]:
    options = replace(options, disable=options.disable | {rule.name for rule in rules if rule.group in options.disable})
    rules = [rule for rule in rules if rule.name not in options.disable and rule.ops != frozenset()]
    stages = [[rule for rule in rules if rule.stage is stage] for stage in Stage]
    return [remark for stage in stages if stage for remark in _settle(module, stage, options)]


def _settle(module: Module, rules: Sequence[Rule], options: Options) -> list[Remark]:
    """The repairs made, then the declines and warnings that still stand."""
    repairs: list[Remark] = []
    standing: dict[int, list[Remark]] = {}
    quiet = 0  # rules in a row that changed nothing
    sweeper = _Sweeper(module, options)
    for turn in range(_MOST_ROUNDS * len(rules)):
        index = turn % len(rules)
        if rules[index].runs_last and quiet < index:
            quiet = 0
            continue
        remarks = sweeper.sweep_with_copies(rules[index])
        repaired = [remark for remark, with_repair in remarks if with_repair]
        repairs += filter(None, repaired)
        standing[index] = [remark for remark, with_repair in remarks if remark and not with_repair]
        if repaired:
            quiet, busy = 0, rules[index]
        elif (quiet := quiet + 1) == len(rules):
            break
    else:
        message = f"This rule was still rewriting after {_MOST_ROUNDS} rounds, and was stopped."
        repairs.append(Remark(busy.name, "warning", message, "Please report this as a bug in graphfix."))
    return repairs + [remark for index in sorted(standing) for remark in standing[index]]


class _Sweeper:
    def __init__(self, module: Module, options: Options) -> None:
        self.module, self.options = module, options
        self._refresh()
        self._size = len(self.nodes)
        self._spent: Counter[str] = Counter()
        self._stopped: dict[str, Remark] = {}  # the rules that overran their budget, each with its remark

    def _refresh(self) -> None:
        self.facts = Facts(self.module, self.options.disable)
        nodes = (node for graph in self.module.graphs() for node in (*graph.nodes.values(), graph.sink))
        self.nodes = [node for node in nodes if not is_final(node)]
        self.ops = {node.op for node in self.nodes}

    def sweep_with_copies(self, rule: Rule) -> list[_Result]:
        """A rule that has given some calls their own functions must see those before a later rule changes them."""
        remarks: list[_Result] = []
        for _ in range(_MOST_ROUNDS):
            functions, found = len(self.module.functions), self.sweep(rule)
            remarks = [(remark, with_repair) for remark, with_repair in remarks if with_repair] + found
            if (None, True) not in found or len(self.module.functions) == functions:
                break
        return remarks

    def sweep(self, rule: Rule) -> list[_Result]:
        """Offer each node to the rule once. Cycles are looked for once at the end, and edit by edit only if found."""
        if rule.ops is not None and rule.ops.isdisjoint(self.ops):
            return []
        if rule.name in self._stopped:
            return [(self._stopped[rule.name], False)]
        module, spent = self.module, self._spent[rule.name]
        module.journal.clear()
        remarks = self._offer(rule, careful=False)
        if module.journal and not _acyclic(module.graphs()):
            module.roll_back(0)
            self._refresh()
            self._spent[rule.name] = spent
            remarks = self._offer(rule, careful=True)
        if module.journal:
            self._refresh()
        return remarks

    def _budget(self) -> int:
        return _FREE_NODES + _NODES_FOR_EACH * self._size

    def _stop(self, rule: Rule, node: Node) -> Remark:
        """Undo the whole sweep: what a rule adds on its way to an overrun is likely to be of no use."""
        self.module.roll_back(0)
        self._refresh()
        outcome = Declined(
            f"This rule would have added more than {self._budget():,} ops to a graph of {self._size:,}, so its last "
            "pass over the graph was undone, and it was stopped.",
            "Write the repair by hand where it is needed, or move the repeated part into a loop or a tf.function.",
        )
        self._stopped[rule.name] = self._remark(rule, node, outcome, lambda: None)
        return self._stopped[rule.name]

    def _offer(self, rule: Rule, careful: bool) -> list[_Result]:
        remarks: list[_Result] = []
        nodes, ops = self._users_first() if rule.users_first else self.nodes, rule.ops
        for node in nodes if ops is None else (node for node in nodes if node.op in ops):
            if node.alive or node is node.graph.sink:
                try:
                    outcome = self._attempt(rule, node, careful)
                except OverBudget:
                    return [(self._stop(rule, node), False)]
                if outcome is not None:
                    repaired = isinstance(outcome, Repaired)
                    drawn = functools.cache(functools.partial(draw_edit, node, self.module.rewired))
                    for part in (outcome, *outcome.also):
                        is_logged = not isinstance(part, Restructured)
                        remarks.append((self._remark(rule, node, part, drawn) if is_logged else None, repaired))
        return remarks

    def _users_first(self) -> list[Node]:
        offered = set(self.nodes)
        return [node for graph in self.module.graphs() for node in reversed(graph.ordered()) if node in offered]

    def _remark(self, rule: Rule, node: Node, outcome: Outcome, drawn: Callable[[], Any]) -> Remark:
        at = outcome.at or node
        file, line = (outcome.table and outcome.table.line) or self.facts.sites.line(at) or (None, None)
        before, after = drawn() if isinstance(outcome, Repaired) else (draw_place(at), None)
        words = outcome.rule or rule.name, outcome.kind, outcome.message, outcome.advice
        remark = Remark(*words, file, line, before=before, after=after, skips=outcome.skips, table=outcome.table)
        function = "" if at.graph is self.module.main and not at.graph.args else f" of function {at.graph.name!r}"
        node_name = f"node {at.name!r}{function}" if file is None and self.options.offline and at.name else ""
        return replace(remark, effect=rule.effect if isinstance(outcome, Repaired) else "", node=node_name)

    def _attempt(self, rule: Rule, node: Node, careful: bool) -> Outcome | None:
        module, edit = self.module, Edit(node, self._budget() - self._spent[rule.name])
        mark, restructurings = len(module.journal), module.restructurings
        module.rewired.clear()
        outcome: Outcome | None
        try:
            outcome = rule.apply(node, Context(edit, self.facts, self.options))
            if isinstance(outcome, Repaired):
                edit.sweep()
                if not careful or _acyclic(module.graphs()):
                    if module.restructurings != restructurings or not _keeps_facts(rule, outcome):
                        self.facts.forget()
                    self._spent[rule.name] += edit.emitted
                    self._size += edit.inlined
                    return outcome
                outcome = Declined("The repair would have made an op wait for its own result.", at=outcome.at)
        except Decline as decline:
            outcome = decline.outcome
        except RanOut:
            outcome = Declined(
                f"Whether a repair is safe here depends on more than {REACH} ops around it, so none was made."
            )
        except (GraphfixError, OverBudget):
            raise
        except Exception as error:
            logging.vlog(1, "graphfix: rule %s crashed", rule.name, exc_info=True)
            first_line = str(error).strip().partition("\n")[0]
            outcome = Declined(
                f"The rule crashed, and the graph was left as it was: {type(error).__name__}: {first_line}",
                "Please report this as a bug in graphfix.",
            )
        if len(module.journal) > mark:
            module.roll_back(mark)
        return outcome


def _keeps_facts(rule: Rule, repair: Outcome) -> bool:
    """What is known of a value stays true when an equal value replaces it, so such repairs share one analysis.

    Analysing again after each would take quadratic time. A restructuring exists to show the analyses more.
    """
    keeps_values = rule.promise in (Promise.SAME_VALUES, Promise.KEEPS_FINITE_VALUES)
    return keeps_values and not isinstance(repair, Restructured)


def _acyclic(graphs: Sequence[Graph]) -> bool:
    return all(len(graph.ordered()) == len(graph.nodes) for graph in graphs if graph.changed)
