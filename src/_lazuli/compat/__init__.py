"""Stands in for `torch_xla`. Each module's `__all__` is what a script may use of it."""
