"""What each strategy's `costs.py` is written in: many layouts as NumPy arrays, and the collectives that they run."""
