"""Draws text from a model's weights where they lie on a mesh, through the same layers that train."""
