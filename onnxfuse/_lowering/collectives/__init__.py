"""Lowering collectives, alone or overlapped with GEMMs."""
