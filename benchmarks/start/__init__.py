"""How long a new process waits for its answers."""
