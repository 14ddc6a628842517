"""Finds a model's files, in a folder or on the Hub."""
