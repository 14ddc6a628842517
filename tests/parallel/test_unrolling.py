"""`train.unroll`: the same gradients with every other setting, and no row copied into a stack."""

import jax
import numpy as np
import pytest

from jaxtrain.step.program import StepProgram
from tests.families import hybrids, own  # noqa: F401  (They register families.)
from tests.layouts import assert_matches, awkward_batch, placed, program_size, small_config, stacks_of

UNROLLED = "train.unroll=true model.layers=3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=1", "train.micro_batch=2 train.recompute_layers=1 train.offload=activations"),
        ("dp=2", "parallel.zero=0 train.micro_batch=2"),
        ("dp=2,tp=2,cp=2,ep=2", "model.experts=4 parallel.zero=3 parallel.tp_overlap=true train.recompute=selective"),
        ("dp=2", "lora.rank=2 model.family=plover model.pattern=RARA model.layers=4 train.micro_batch=2"),
    ],
)
@pytest.mark.sampled(every=3)
def test_the_gradients_match(mesh, settings):
    assert_matches(small_config(mesh, f"{UNROLLED} {settings}"))


@pytest.mark.slow
def test_steps_and_evaluation_in_fp8_agree_with_the_loops():
    def run(unroll):
        settings = f"train.precision=fp8 train.fp8_scaling=delayed train.micro_batch=2 train.unroll={unroll}"
        program = StepProgram(small_config("dp=2", settings))
        state, batch = program.init_state(), placed(program, awkward_batch(program.config))
        loss = program.evaluate(state.weights, batch)[0]
        state, metrics = program.step(state, batch, 1e-3)
        return jax.device_get([loss, metrics["grad_norm"], state.fp8_ranges])

    for found, expected in zip(run("true"), run("false"), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-2)


def test_only_small_values_are_written_into_stacks():
    def largest_stack(unroll):
        config = small_config("dp=2", f"model.layers=5 train.precision=bf16 train.micro_batch=2 train.unroll={unroll}")
        return max(stack.size for stack in stacks_of(StepProgram(config)) if stack.shape[:1] == (5,))

    assert largest_stack("true") == 5 * 32 < largest_stack("false") / 10


def test_a_pipeline_keeps_its_loop():
    assert program_size(small_config("pp=2", UNROLLED)) == program_size(small_config("pp=2", "model.layers=3"))
