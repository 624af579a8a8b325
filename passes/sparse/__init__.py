"""What the sparse passes share: finding tables and their updates, and computing on rows alone."""
