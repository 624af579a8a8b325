"""Judges graphfix against stock `tf.function` on random formulas, with mpmath as the referee.

`verdict.py` states the property, `rounding.py` says what counts as rounding, and `truth.py` says what is true at a
singular point. Those files and all that they import use neither TensorFlow nor graphfix.
"""
