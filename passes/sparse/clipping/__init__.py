"""Norms, clipping and checks of a sparse gradient, taken over its touched rows."""
