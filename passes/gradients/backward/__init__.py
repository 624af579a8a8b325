"""Finds the gradient of a forward op in a graph, edits it, and derives it again for a formula that was restated."""
