"""The simplifications that run before fusion."""
