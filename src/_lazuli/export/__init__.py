"""Writes `torch.export` programs as StableHLO."""
