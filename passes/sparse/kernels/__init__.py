"""The native CPU kernels: their C source, the loader, and the bytecode and ops through which Python uses them."""
