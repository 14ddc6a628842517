"""Writes jaxtrain's own files, and knows them from other programs'."""
