"""The state that a sparse update keeps beside its tables while a step runs: history, stores and flushes."""
