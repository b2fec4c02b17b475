"""The targets and their devices. Nothing outside this package tells one from another."""
