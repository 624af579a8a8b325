"""What a conditional on a tensor means. The tracing shims and the passes both build on this."""
