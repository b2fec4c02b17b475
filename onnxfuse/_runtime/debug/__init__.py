"""What a run shows to `verify`."""
