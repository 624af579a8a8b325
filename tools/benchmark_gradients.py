"""The same as `python tools/benchmark.py gradients`."""

from benchmarks.gradients import main

main()
