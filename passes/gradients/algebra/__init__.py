"""Exact algebra on formulas: a normal form, power series, and ratios of polynomials in `exp(x)`."""
