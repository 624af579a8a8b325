"""Where the engine is handed the rules and the shims."""

from collections.abc import Iterable
from typing import Any

from graphfix._options import Options, disabled_names
from graphfix._shims import SHIMS
from graphfix._shims.tapes import NO_GRADIENT
from graphfix._tracing.rewrite import Recipe
from graphfix.passes import RULES


def make_recipe(disable: str | Iterable[str] = (), **options: Any) -> Recipe:
    known = {name for rule in RULES for name in rule.names} | {shim.rule for shim in SHIMS if shim.rule} | {NO_GRADIENT}
    return Recipe(RULES, SHIMS, Options(disable=disabled_names(disable, known), **options))
