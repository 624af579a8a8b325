"""Each benchmark is a module with a `main()`, listed in tools/benchmark.py."""
