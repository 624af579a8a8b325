"""A value that a mask leaves out, or that has weight 0, adds nothing to the loss or to a gradient."""
