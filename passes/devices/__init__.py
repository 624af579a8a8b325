"""Missing kernels, and placement on devices."""
