"""What every family of repairs needs to know of a value: whether it may be zero, infinite or NaN, and why."""
