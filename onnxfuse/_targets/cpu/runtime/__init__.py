"""The cpu device and its thread pool."""
