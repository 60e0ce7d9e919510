"""Prices programs with no fleet and no Ray."""
