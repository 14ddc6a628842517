"""Checks that a family mixes rows, tokens, heads and experts only through `ops`."""
