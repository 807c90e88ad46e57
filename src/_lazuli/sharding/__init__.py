"""Tensors that are spread over XLA's devices."""
