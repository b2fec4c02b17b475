"""The loops over K."""
