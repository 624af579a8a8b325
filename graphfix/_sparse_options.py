"""The options of the third law. They stand outside `passes/`, which cannot be imported without TensorFlow."""

from dataclasses import dataclass

from graphfix._engine.options import check_choice

SPARSE_MODES = ("exact", "lazy", "immediate")


@dataclass(frozen=True)
class SparseOptions:
    mode: str = "exact"
    merge_rows: bool = False  # offline: sum repeated rows before nonlinear work on them, instead of warning

    def __post_init__(self) -> None:
        check_choice("sparse", self.mode, SPARSE_MODES)

    @property
    def is_lazy(self) -> bool:
        return self.mode == "lazy"
