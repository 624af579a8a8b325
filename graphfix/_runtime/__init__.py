"""Notices each use of a variable from outside the step that keeps state beside it. It knows nothing of optimizers."""
