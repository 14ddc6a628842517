"""The rows of chosen tokens train beside the adapters, on every layout."""

import jax
import numpy as np
import pytest

from jaxtrain import planner
from jaxtrain.errors import InputError
from jaxtrain.schedules import NAMES
from jaxtrain.step.program import StepProgram
from tests.layouts import answer_of, assert_matches, awkward_batch, counts_of, small_config
from tests.parallel.test_any_layout import DRAWS, draw

# The first and the last id, and some on each side of every edge between slices.
ROWS = "lora.rank=2 lora.tokens=0,5,15-18,22-24,32-35,44-46,50-52,66"
LAYOUTS = [
    ("dp=1", "model.tied=true train.micro_batch=2"),
    ("dp=1", ""),
    ("tp=4", "model.tied=true"),
    ("tp=2", "parallel.tp_overlap=true"),
    ("cp=2", "train.freeze=head"),
    ("cp=2", "train.freeze=embed parallel.context=ulysses"),
    ("ep=2", "model.experts=4"),
    *((f"dp={dp}", f"parallel.zero={zero} train.global_batch=6") for zero, dp in enumerate((2, 3, 3, 3))),
    *(("pp=2", f"parallel.schedule={name} model.layers=4 model.tied={n % 2 == 0}") for n, name in enumerate(NAMES)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "settings"), LAYOUTS)
@pytest.mark.sampled(every=len(LAYOUTS))
def test_each_axis_alone(mesh, settings):
    assert_matches(small_config(mesh, f"{ROWS} {settings}"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.sampled(every=12)
def test_all_axes_and_schedules(seed):
    assert_matches(draw(503 + seed, all_axes=True, tuning=ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
@pytest.mark.sampled(every=3)
def test_lower_precisions_stay_near_fp32(precision):
    configs = [small_config("dp=1", f"{ROWS} model.layers=1 train.precision={it}") for it in (precision, "fp32")]
    low, exact = (answer_of(StepProgram(config), awkward_batch(config)).gradients for config in configs)
    for name in ("embed.lora_rows", "head.lora_rows"):
        error = np.linalg.norm(low[name] - exact[name]) / np.linalg.norm(exact[name])
        assert error < (0.3 if precision == "fp8" else 0.05), name


def test_they_start_as_the_tables_rows_and_only_they_have_optimizer_state():
    program = StepProgram(small_config("dp=3,tp=2", "lora.rank=2 lora.tokens=3,66 train.global_batch=6"))
    weights = program.init_weights(["head", "head.lora_rows"])
    table, rows = (np.asarray(program.placement.to_portable(*item)) for item in weights.items())
    np.testing.assert_array_equal(rows, table[[3, 66]])
    moments = jax.tree.map(np.shape, program.portable_state.optimizer[0].mu)
    assert moments["embed.lora_rows"] == (2, 32) and "embed" not in moments


def test_the_planner_counts_their_matmuls_as_the_step_does():
    configs = [small_config("tp=2", settings) for settings in ("lora.rank=2", "lora.rank=2 lora.tokens=0-39")]
    counted = np.diff([counts_of(config).flops for config in configs])
    assert counted == 6 * 8 * 16 * 40 * 32 == np.diff([planner.predict(config).flops for config in configs])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora.tokens=3", "no effect without lora.rank"),
        ("lora.rank=2 lora.tokens=67", "lora.tokens=66 would work"),
        ("lora.rank=2 lora.tokens=end", "is not a token's id"),
        ("lora.rank=2 lora.tokens=3 train.freeze=embed,head", r"lora.tokens=\[\]"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        small_config("dp=1", settings)
