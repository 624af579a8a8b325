"""The one place where the engine is handed the rules and the shims. Every entry point starts here."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from graphfix._engine.options import Options, disabled_names
from graphfix._tracing.rewrite import Recipe
from graphfix.passes import RULES
from graphfix.passes.nonfinite.runtime import raising
from graphfix.passes.shims import SHIMS


class _Standard(Recipe):
    """Rules and shims hold closures, so a pickle keeps only the options, and looks the rest up when it is loaded."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _remake, (self.options, self.story)


def _remake(options: Options, story: Callable[..., str]) -> Recipe:
    return replace(make_recipe(), options=options, story=story)


def make_recipe(disable: str | Iterable[str] = (), **options: Any) -> Recipe:
    known = {name for rule in RULES for name in rule.names}
    return _Standard(RULES, SHIMS, Options(disable=disabled_names(disable, known), **options), raising)
