"""Deferred rows: the history from which they are caught up, and the hooks that keep them from being seen."""
