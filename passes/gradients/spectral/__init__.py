"""Functions of a matrix that are written with its eigenvectors, at repeated eigenvalues."""
