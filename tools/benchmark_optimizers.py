"""The same as `python tools/benchmark.py optimizers`."""

from benchmarks.optimizers import main

main()
