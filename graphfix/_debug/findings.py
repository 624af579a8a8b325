"""What one of the independent checks of `verify` found."""

from dataclasses import dataclass, field

from graphfix._log.remarks import Remark

FIND_THE_RULE = (
    "Find the rule at fault by passing names from graphfix.report(step) to disable=, and report it as a bug."
)


@dataclass
class Findings:
    confirmed: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    wrong: list[Remark] = field(default_factory=list)
