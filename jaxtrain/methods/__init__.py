"""Chooses among ways to do the same work: attention, the experts' grouped matmul and exchange, and `tp`'s overlap.

`rule.py` picks what is usually the fastest, with no device. `race.py` checks and times the candidates on a run's own.
"""
