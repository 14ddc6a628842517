"""Pipeline parallelism: which layers each stage holds. The schedules are in `jaxtrain.schedules`."""
