"""Transformers' continuous batching and its server, on the device."""
