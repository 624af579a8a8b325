"""The one place where the engine is handed the rules and the shims. Every entry point starts here."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from graphfix._engine.options import Options, disabled_names
from graphfix._sparse_options import SparseOptions
from graphfix._tracing.rewrite import Pipeline
from graphfix.passes import RULES
from graphfix.passes.nonfinite.runtime import raising
from graphfix.passes.shims import SHIMS


class _Standard(Pipeline):
    """Rules and shims hold closures, so a pickle keeps only the options, and looks the rest up when it is loaded."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _remake, (self.options, self.explanation)


def _remake(options: Options, explanation: Callable[..., str]) -> Pipeline:
    return replace(make_pipeline(), options=options, explanation=explanation)


def make_pipeline(
    disable: str | Iterable[str] = (), *, sparse: str = "exact", merge_rows: bool = False, **options: Any
) -> Pipeline:
    known = {name for rule in RULES for name in rule.names}
    checked = Options(disable=disabled_names(disable, known), **options).having(SparseOptions(sparse, merge_rows))
    return _Standard(RULES, SHIMS, checked, raising)
