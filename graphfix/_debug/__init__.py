"""explain and verify: one batch, run without a lasting change of state."""
