"""The one place where the engine is handed the rules and the shims. Every entry point starts here."""

from collections.abc import Iterable
from typing import Any

from graphfix._engine.options import Options, disabled_names
from graphfix._tracing.rewrite import Recipe
from graphfix.passes import RULES
from graphfix.passes.nonfinite.runtime import raising
from graphfix.passes.shims import SHIMS


def make_recipe(disable: str | Iterable[str] = (), **options: Any) -> Recipe:
    known = {name for rule in RULES for name in rule.names}
    return Recipe(RULES, SHIMS, Options(disable=disabled_names(disable, known), **options), raising)
