"""Generates C from the kernel IR."""
