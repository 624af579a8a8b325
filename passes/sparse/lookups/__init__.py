"""Keeps a lookup and its gradient sparse through copies, transformations, branches and loops."""
