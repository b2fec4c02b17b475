"""Data sets: reading, generating and recording them."""
