"""One process of a job that sums over all its devices, and prints what the compile cache did.

usage: cache_user.py PLATFORM FOLDER. It runs on the CPU with PLATFORM's cache rules, and checks FOLDER's locks.
"""

import fcntl
import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxtrain
from jaxtrain.diagnostics.storage_check import check_storage
from jaxtrain.job import backend, compile_cache
from jaxtrain.job.launchers import find_process
from jaxtrain.settings.cluster import ClusterConfig

if __name__ == "__main__":
    configure, events, process = compile_cache.configure, [], find_process()
    compile_cache.configure = lambda platform, *rest: configure(sys.argv[1], *rest)
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    mesh = jax.sharding.Mesh(np.array(backend.connect("cpu", process, ClusterConfig(), 2)), ("all",))
    rows = jax.sharding.NamedSharding(mesh, jax.P("all"))
    numbers = jax.make_array_from_callback((4,), rows, lambda part: np.arange(4.0)[part])
    total = float(jax.jit(lambda numbers: (numbers * numbers).sum())(numbers))
    if process.rank:
        fcntl.flock = lambda *args: None  # As on a mount whose locks reach no other host.
    problems = check_storage(Path(sys.argv[2]), process.rank)["problems"]
    hits = events.count("/jax/compilation_cache/cache_hits")
    print(json.dumps({"total": total, "hits": hits, "package": jaxtrain.__file__, "problems": problems}))
