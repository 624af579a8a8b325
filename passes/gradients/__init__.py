"""A formula gives what it means in real numbers."""
