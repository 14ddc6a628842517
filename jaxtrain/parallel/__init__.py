"""A folder for each axis's strategy; the `executor` that runs them; and what is found by tracing a layer."""
