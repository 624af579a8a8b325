"""One thin mutable layer over GraphDef and FunctionDef."""
