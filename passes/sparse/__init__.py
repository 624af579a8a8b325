"""A sparse gradient means its dense sum, and costs only its rows."""
