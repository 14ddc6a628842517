"""Tensor parallelism with sequence parallelism, and the split vocabulary."""
