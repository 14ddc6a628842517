"""The fused attention to a cache beside its twin, and the time of a decoding step with each."""

import functools
import time

import jax
import jax.numpy as jnp

from benchmarks.gpu_check import machine
from benchmarks.gpu_check.job import Context, Unavailable
from jaxtrain.config import load_config, resolve
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.kernels.cached_attention import CachedAttention, in_blocks
from jaxtrain.methods import decoding, libraries
from jaxtrain.methods.attention_check import TOLERANCE
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.placement import Placement
from jaxtrain.sampling.sampler import Demand, Sampler
from jaxtrain.sampling.scheduling import Request
from jaxtrain.sampling.working_weights import WorkingWeights


def beside_the_twin(context: Context) -> None:
    machine.start(context)
    for width in context.size((64, 128, 256), (16,)):
        with context.result(f"pallas attention to a cache, heads of {width}") as facts:
            errors = jax.jit(functools.partial(decoding.errors_of, _fused(context)))
            worst = float(errors(*decoding.samples_for(width, jnp.dtype("bfloat16"))).max())
            facts |= {"error": worst, "ok": worst <= TOLERANCE["bfloat16"]}


def steps(context: Context) -> None:
    device, model = machine.start(context), context.size("model.preset=llama3-1b", "model.layers=1")
    placement = Placement(Layout(resolve(load_config(model, "train.precision=bf16", mesh="dp=1"))), [device])
    working = WorkingWeights(placement)
    weights, tokens = working.of(placement.initial_weights(jnp.uint32(0)).__getitem__), context.size(512, 8)
    for slots in context.size((1, 64), (1,)):
        requests = [Request([1, 2, 3], tokens, (number,)) for number in range(slots)]
        for name in "pallas", "portable":
            with context.result(f"{name} decoding, {slots} at a time") as facts:
                kernel = _fused(context) if name == "pallas" else in_blocks
                sampler = Sampler(placement, working, Demand.of(requests), Decoding(), (), attention=kernel)
                sampler.sample(weights, requests, 1.0)
                began = time.perf_counter()
                sampler.sample(weights, requests, 1.0)
                facts["ms_a_step"] = 1e3 * (time.perf_counter() - began) / tokens


def _fused(context: Context) -> CachedAttention:
    if missing := libraries.lacks_triton():
        raise Unavailable(missing)
    from jaxtrain.kernels.pallas_cached_attention import in_place

    return functools.partial(in_place, interpret=context.platform == "cpu")
