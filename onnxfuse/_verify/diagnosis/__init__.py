"""Finding the cause of a mismatch."""
