"""Formulas that are 0 / 0 at a point and have a limit there, as `sin(t) / t` has."""
