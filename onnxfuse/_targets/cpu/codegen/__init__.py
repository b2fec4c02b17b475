"""C source from kernel descriptions."""
