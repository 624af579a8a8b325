"""Facts about values, computed on demand. Rules ask these instead of matching spellings."""
