"""What the sparse rules share: which tensors are zero but for some rows, and how to compute only those rows."""
