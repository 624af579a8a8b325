"""An optimizer's dense update, done on the rows of the batch alone."""
