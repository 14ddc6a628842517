"""An objective's teacher: scores the rows that a run will need, before the student is in memory, and keeps them."""
