"""The guard of `on_nonfinite`, and warnings about checks that do not check."""
