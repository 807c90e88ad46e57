"""XLA as a back end."""
