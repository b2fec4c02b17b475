"""C kernels for the processor: loops in the .h files, and the code that fills their hooks."""
