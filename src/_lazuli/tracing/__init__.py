"""Ahead-of-time tracing, for packages and for export."""
