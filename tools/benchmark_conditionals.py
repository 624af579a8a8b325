"""The same as `python tools/benchmark.py conditionals`."""

from benchmarks.conditionals import main

main()
