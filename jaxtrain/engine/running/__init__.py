"""The parts of one training run, from its settings to its last step. `session.py` puts them together."""
