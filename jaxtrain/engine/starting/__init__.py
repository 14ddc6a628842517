"""What a run asks of the planner before JAX starts."""
