"""Where each of our weights is among a model's tensors, and reading any region of one into NumPy."""
