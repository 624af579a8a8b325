"""Roots and angles whose input rounds past the end of its range, as a cosine rounds above 1."""
