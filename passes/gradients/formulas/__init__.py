"""Formulas whose real value and slope are finite, and that floats lose. docs/formulas.md shows the four families."""
