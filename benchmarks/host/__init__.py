"""The host's own work: overhead, scale and decoding."""
