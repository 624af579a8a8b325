"""Logs and quotients whose operands overflow or underflow, while the result is an ordinary number."""
