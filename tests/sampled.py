"""The sampler on weights in their one-device form."""

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxtrain.checkpoints.arrays import open_weight
from jaxtrain.config import load_config
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.kernels.cached_attention import in_blocks
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.placement import Placement
from jaxtrain.sampling.caches import STRETCH, Decode, Prefill
from jaxtrain.sampling.forward import Forward
from jaxtrain.sampling.sampler import Demand, Sampler
from jaxtrain.sampling.scheduling import Request
from jaxtrain.sampling.working_weights import WorkingWeights


def saved_weights(checkpoint):
    names = blueprint_of(checkpoint.config.model).weights
    return {name: open_weight(checkpoint, name)(()).astype(np.float32) for name in names}


def on_one_device(model):
    return load_config(mesh="dp=1").model_copy(update={"model": model})


def working_on(config, weights, stays_sharded=False):
    placement = Placement(Layout(config), jax.devices()[: config.mesh.devices])
    working = WorkingWeights(placement, stays_sharded)
    return placement, working, working.of(lambda name: placement.from_portable(name, np.asarray(weights[name])))


def sample(config, weights, requests, how, stops=(), stays_sharded=False, **options):
    placement, working, held = working_on(config, weights, stays_sharded)
    sampler = Sampler(placement, working, Demand.of(requests), how, stops, **options)
    return sampler.sample(held, requests, how.temperature)


def greedy(model, weights, prompt, count):
    return sample(on_one_device(model), weights, [Request(prompt, count, ())], Decoding(temperature=0))[0][0].ids


def logits_of(model, weights, ids, by_token=False):
    """Each row is prefilled, or else decoded from its first token on."""
    (rows, length), (placement, working, held) = ids.shape, working_on(on_one_device(model), weights)
    padded = length + -length % STRETCH
    forward = Forward(placement, working, padded, ExpertMethods(), in_blocks)

    def run(held, cache, tokens):
        hidden, cache = forward(held, cache, tokens)
        return forward.head(held).logits(hidden)[:, : model.vocab], cache

    specs = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(), "check_vma": False}
    run, cache, columns = jax.jit(jax.shard_map(run, mesh=placement.mesh, **specs)), forward.blank_cache(rows), []
    if by_token:
        for position in range(length):
            logits, cache = run(held, cache, Decode(ids[:, position], np.full(rows, position), np.ones(rows, bool)))
            columns.append(logits)
        return np.stack(columns, 1)
    tokens, positions = np.pad(ids, [(0, 0), (0, padded - length)]).ravel(), np.tile(np.arange(padded), rows)
    logits, _ = run(held, cache, Prefill(tokens, positions, positions < length, 0, *np.zeros((3, 1), int)))
    return np.asarray(logits).reshape(rows, padded, -1)[:, :length]
