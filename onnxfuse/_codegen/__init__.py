"""Schedules and source for the kernels."""
