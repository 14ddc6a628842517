"""Runs a schedule's ticks, and in each the passes of a stage's layers."""
