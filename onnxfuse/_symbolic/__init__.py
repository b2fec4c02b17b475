"""Dimension and index expressions."""
