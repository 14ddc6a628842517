"""Scaling laws: the published one, and those fitted to a sweep."""
