"""Norms, directions and angles at the origin."""
