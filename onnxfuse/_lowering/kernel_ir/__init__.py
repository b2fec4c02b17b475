"""Kernel descriptions: what a kernel computes, on any target."""
