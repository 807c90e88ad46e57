"""Turns the graphs that AOTAutograd produces into calls of compiled functions."""
