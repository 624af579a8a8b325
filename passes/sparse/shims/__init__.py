"""Shims for library code that treats IndexedSlices nonlinearly."""
