"""Packages of language models, whose runtime can generate."""
