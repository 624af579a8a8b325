"""The same as `python tools/benchmark.py replicas`."""

from benchmarks.replicas import main

main()
