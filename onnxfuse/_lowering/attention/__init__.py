"""Lowering attention."""
