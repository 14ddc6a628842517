"""Paths and locks; `reading` users' files, `writing` jaxtrain's own, and the `storage` of checkpoints. No JAX."""
