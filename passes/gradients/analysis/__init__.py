"""Facts that only the gradient rules need."""
