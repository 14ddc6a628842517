"""A step's peak memory and time, from a traced layer and from each strategy's `costs.py` in `jaxtrain.parallel`."""
