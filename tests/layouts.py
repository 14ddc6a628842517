"""A small model, an awkward batch, and the comparison of a layout with an independent one-device model."""

import functools

import jax
import numpy as np

from jaxtrain.analysis.counting import count
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.verification import Answer, answer, compare
from jaxtrain.families.registry import blueprint_of
from jaxtrain.step.program import StepProgram
from tests.reference_model import as_tensors, forward, reference_answer

# The large initial weights make attention and routing far from uniform, so that a wrong mask or route shows.
SMALL = {
    "model": {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "mlp": 24, "vocab": 67, "init_std": 0.2},
    "data": {"seq_len": 16},
    "train": {"global_batch": 8},
}


def small_config(mesh="dp=1", settings=""):
    return resolve(load_config(SMALL, *settings.split(), mesh=mesh))


def awkward_batch(config, seed=0):
    """Rows of unequal length with up to three documents and some unlabelled tokens. One row is full, one is empty."""
    rng, rows, length = np.random.default_rng(seed), config.train.global_batch, config.data.seq_len
    used = np.array([length, 0, *rng.integers(2, length + 1, rows)])[:rows]
    column = np.arange(length)
    starts = np.zeros((rows, length), bool)
    starts[:, 0] = True
    if config.data.packing:
        starts[np.arange(rows)[:, None], rng.integers(0, length, (rows, 2))] = True
    real = column < used[:, None]
    inputs, targets = rng.integers(0, config.model.vocab, (2, rows, length))
    return {
        "inputs": inputs * real,
        "targets": np.where(real & (rng.random((rows, length)) < 0.8), targets, -100),
        "positions": (column - np.maximum.accumulate(column * starts, axis=1)) * real,
        "segments": starts.cumsum(1) * real,
    }


def reader(batch):
    return lambda start, stop: {key: value[start:stop] for key, value in batch.items()}


def placed(program, batch):
    return program.place_batch(reader(batch), len(batch["inputs"]))


def random_weights(config):
    """In the one-device form. Norm scales and biases are random too, as ones and zeros would hide mistakes."""
    rng = np.random.default_rng(1)
    return {
        name: (weight.mean + (weight.std or 0.1) * rng.standard_normal(weight.shape)).astype(np.float32)
        for name, weight in blueprint_of(config.model, config.tuning).weights.items()
    }


def place_weights(program, weights):
    """Pads on the host: an independent check of the layout, which also spares a compilation per weight."""
    padded = {}
    for name, split in program.layout.splits.items():
        whole = weights[name]
        if split.weight.stacked:
            slots = program.layout.layer_slots[split.weight.group].layers.ravel().tolist()
            by_layer = dict(zip(sorted(set(slots) - {-1}), whole, strict=True))
            whole = np.stack([by_layer.get(layer, 0 * whole[0]) for layer in slots])
        padded[name] = np.pad(whole, [(0, full - n) for n, full in zip(whole.shape, split.padded_shape, strict=True)])
    return jax.device_put(padded, program.placement.shardings)


def answer_of(program, batch, weights=None):
    weights = place_weights(program, weights or random_weights(program.config))
    return answer(program, weights, reader(batch), len(batch["inputs"]))


def merged(config, weights):
    """The model's own weights, each with its adapter added and its trained rows in place."""
    ids = [token for first, last in config.lora.tokens or () for token in range(first, last + 1)]

    def whole(name, value):
        if f"{name}.lora_a" in weights:
            return value + config.lora.scale * weights[f"{name}.lora_a"] @ weights[f"{name}.lora_b"]
        if f"{name}.lora_rows" in weights:
            value = value * 1
            value[ids] = weights[f"{name}.lora_rows"]
        return value

    return {name: whole(name, value) for name, value in weights.items() if ".lora_" not in name}


def tuned_answer(config, weights, batch):
    if not config.lora.rank and not config.train.freeze:
        return reference_answer(config.model, weights, batch)
    tensors = as_tensors(weights)
    loss, objective, _ = forward(config.model, merged(config, tensors), batch)
    objective.backward()
    gradients = {name: tensors[name].grad.numpy() for name in blueprint_of(config.model, config.tuning).trained}
    return Answer(loss.item(), np.sqrt(sum((gradient**2).sum() for gradient in gradients.values())), gradients)


def check(config, batch=None, weights=None):
    batch, weights = batch or awkward_batch(config), weights or random_weights(config)
    found = answer_of(StepProgram(config), batch, weights)
    return compare(str(config.mesh), found, tuned_answer(config, weights, batch))


def assert_matches(config, batch=None, weights=None):
    verification = check(config, batch, weights)
    assert verification.ok, str(verification)


def bodies(jaxpr):
    yield jaxpr.eqns
    for eqn in jaxpr.eqns:
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from bodies(inner)


def stacks_of(program):
    """The abstract values of the buffers that a step's loops write slices of."""
    eqns = (eqn for body in bodies(program.trace_step().jaxpr.jaxpr) for eqn in body)
    return [eqn.outvars[0].aval for eqn in eqns if eqn.primitive.name == "dynamic_update_slice"]


def counts_of(config):
    return count(StepProgram(config).trace_step().jaxpr)


@functools.cache
def compiled(config):
    return StepProgram(config).compile_step()


def temp_bytes(config):
    return compiled(config).memory_analysis().temp_size_in_bytes


def state_bytes(config):
    return compiled(config).memory_analysis().alias_size_in_bytes


def program_size(config):
    """The number of operations handed to the compiler."""
    return StepProgram(config).trace_step().lower().as_text().count(" = ")
