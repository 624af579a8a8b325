"""The tf.function front end: trace with shims, rewrite, and turn the IR back into live functions."""
