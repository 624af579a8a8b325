"""Runs a benchmark: python tools/benchmark.py NAME [FLAGS]. `NAME --help` lists the flags."""

import importlib
import sys

BENCHMARKS = {
    "click": "the first epoch of a model with 52 tables, beside PyTorch",
    "conditionals": "repaired conditionals against a safe tf.where by hand",
    "gpu-export": "compiled steps as StableHLO, for a machine without TensorFlow",
    "gpu-run": "times those steps with JAX, beside PyTorch",
    "formulas": "a restated formula against the stable one written by hand",
    "gradients": "what the gradient repairs cost a training step",
    "nonfinite": "what on_nonfinite costs",
    "offline": "time and memory of rewriting a file",
    "optimizers": "whether a step grows with the table, for each optimizer",
    "overheads": "what graphfix costs where it has little to gain",
    "reads": "a round of predict and train, over the two apart",
    "replicas": "time and bytes of a step on two worker processes",
    "tracing": "the time to trace a large step, against tf.function",
}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in BENCHMARKS:
        name = sys.argv.pop(1)
        sys.argv[0] += f" {name}"  # for the usage line
        importlib.import_module(f"benchmarks.{name.replace('-', '_')}").main()
    else:  # the single table's sections are named directly, and may be combined
        listing = "\n".join(f"  {name:14}{summary}" for name, summary in BENCHMARKS.items())
        importlib.import_module("benchmarks.single_table").main(
            f"other benchmarks, each with its own flags:\n{listing}"
        )


if __name__ == "__main__":
    main()
