"""A function with an alias must go on being called, as TPU conversion and quantization select it by that alias."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from graphfix._ir.calls import CallSites
from graphfix._ir.graph import Module
from graphfix._log.remarks import Remark


def count_calls(module: Module, names: Iterable[str]) -> Counter[str]:
    sites = CallSites(module)
    return Counter({name: len(sites.of(module.functions[name])) for name in names if name in module.functions})


def forgone(possible: Sequence[Remark], made: Sequence[Remark], aliases: Iterable[str]) -> list[Remark]:
    """A decline for each repair that was possible only by inlining or copying the functions with these aliases."""
    done = Counter((remark.rule, remark.message) for remark in made)
    names = ", ".join(map(repr, sorted(set(aliases))))
    declines = []
    for remark in possible:
        done[remark.rule, remark.message] -= 1
        if remark.outcome == "repaired" and done[remark.rule, remark.message] < 0:
            message = f"This repair would have to cross the call of a function with an alias ({names}), which is kept."
            advice = "Move the whole formula into that function or out of it, or export without the alias."
            declines.append(replace(remark, outcome="declined", message=message, advice=advice, after=None, table=None))
    return declines
