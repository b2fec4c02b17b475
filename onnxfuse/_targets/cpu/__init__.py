"""The CPU target: C templates in .h files, the generators of their functors, and a thread pool."""
