"""PyTorch/XLA's names for sharding."""
