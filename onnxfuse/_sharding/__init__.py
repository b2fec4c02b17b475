"""Tensor parallelism: split a transformer into one model for each rank, as Megatron-LM lays it out."""
