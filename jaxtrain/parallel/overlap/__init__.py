"""`parallel.tp_overlap`: gives each of a layer's collectives some matmuls to run beside."""
