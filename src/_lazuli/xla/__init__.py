"""XLA as a back end, and StableHLO as a format for export."""
