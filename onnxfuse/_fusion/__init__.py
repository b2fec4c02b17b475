"""Decide the regions, record the refusals, and write the regions as functions."""
