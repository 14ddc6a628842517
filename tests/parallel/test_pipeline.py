import jax.numpy as jnp
import pytest

from jaxtrain.errors import InputError
from jaxtrain.schedules import NAMES
from jaxtrain.step.program import StepProgram
from jaxtrain.tracing import loops
from tests.layouts import (
    assert_matches,
    awkward_batch,
    compiled,
    counts_of,
    place_weights,
    placed,
    program_size,
    random_weights,
    small_config,
    temp_bytes,
)
from tests.reference_model import reference_answer

# Each schedule meets each stage count, and each of these companions.
COMPANIONS = [
    ("", "train.global_batch=7 model.layers=8"),
    (",dp=2", "train.global_batch=4 model.layers=7 parallel.zero=3 model.tied=true"),
    (",dp=2,tp=2", "train.global_batch=18 model.layers=5 parallel.zero=2 train.recompute=full"),
]


@pytest.fixture(autouse=True)
def unwritten_memory_holds_nan(monkeypatch):
    """It is zero on a CPU, which would hide a read of it that a GPU would not forgive."""

    def poisoned(shape, dtype):
        return jnp.full(shape, jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 0, dtype)

    monkeypatch.setattr(loops, "unwritten", poisoned)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("schedule", NAMES)
@pytest.mark.sampled(every=2)
def test_each_schedule_matches_one_device(schedule, stages):
    axes, settings = COMPANIONS[(NAMES.index(schedule) + stages) % len(COMPANIONS)]
    assert_matches(small_config(f"pp={stages}{axes}", f"parallel.schedule={schedule} train.micro_batch=1 {settings}"))


def test_thirty_layers_on_four_stages():
    assert_matches(small_config("pp=4", "model.layers=30 model.init_std=0.1"))


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "experts"), [("1f1b", 4), ("dualpipe_v", 0)])
def test_masked_ticks_and_spare_layers_change_nothing(schedule, experts):
    config = small_config("pp=3,cp=2", f"parallel.schedule={schedule} model.layers=4 model.experts={experts}")
    assert config.table_for(8).aligned
    assert_matches(config)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "tables"), [("dp=2,tp=2", "split"), ("pp=2,cp=2", "split"), ("pp=2", "ends")])
def test_evaluation_gives_the_training_loss(mesh, tables):
    config = small_config(mesh, f"parallel.schedule=dualpipe_v parallel.zero=3 model.layers=5 parallel.tables={tables}")
    program, batch, weights = StepProgram(config), awkward_batch(config), random_weights(config)
    total, labels = program.evaluate(place_weights(program, weights), placed(program, batch))
    assert labels == (batch["targets"] >= 0).sum()
    assert total / labels == pytest.approx(reference_answer(config.model, weights, batch).loss, abs=1e-5)


@pytest.mark.slow
def test_1f1b_memory_does_not_grow_with_micro_batches():
    def memory(schedule, micro_batches):
        settings = f"parallel.schedule={schedule} train.micro_batch=1 train.global_batch={micro_batches}"
        return temp_bytes(small_config("pp=4", f"model.layers=8 data.seq_len=128 {settings}"))

    assert memory("1f1b", 64) == pytest.approx(memory("1f1b", 8), rel=0.1)
    assert memory("1f1b", 64) < memory("afab", 32) / 2


@pytest.mark.parametrize("schedule", NAMES)
def test_program_size_does_not_grow_with_micro_batches(schedule):
    few, many = (
        program_size(small_config("pp=4", f"model.layers=8 parallel.schedule={schedule} {rows} train.micro_batch=1"))
        for rows in ("train.global_batch=16", "train.global_batch=64")
    )
    assert many == few


@pytest.mark.slow
def test_the_compiler_leaves_the_head_and_the_embedding_inside_their_conditions():
    computations = compiled(small_config("pp=2")).as_text().split("\n\n")
    (tick,) = (text for text in computations if " collective-permute(" in text)
    assert " all-reduce(" not in tick and " dot(" not in tick


def test_stages_share_the_head_and_none_computes_it_in_vain():
    settings = "model.layers=4 model.vocab=4096"
    alone, piped = (counts_of(small_config(mesh, settings)) for mesh in ("pp=1", "pp=4"))
    assert 4 * piped.flops == pytest.approx(alone.flops, rel=1e-4)
    activations = 4 * 8 * 16 * 32
    assert piped.bytes("all_reduce", "pp") == pytest.approx(4 * activations, rel=0.01)
    assert piped.bytes("ppermute", "pp") > 2 * activations


@pytest.mark.slow
@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        (
            "pp=3,tp=2",
            "parallel.tables=ends model.tied=true model.layers=7 model.vocab=257 parallel.schedule=interleaved",
        ),
        ("pp=2,dp=2", "parallel.tables=ends parallel.schedule=dualpipe_v parallel.zero=3"),
        ("pp=2,cp=2", "parallel.tables=first parallel.zero=2"),
        ("pp=2,tp=2", "parallel.tables=ends lora.rank=2 lora.tokens=3-5,60"),
    ],
)
def test_tables_at_the_ends_match_one_device(mesh, settings):
    assert_matches(small_config(mesh, settings))


def test_tables_at_the_ends_cross_the_stages_once_a_step_and_cost_the_last_stage_layers():
    config = small_config("pp=4", "model.layers=10 model.vocab=336 parallel.tables=ends")
    assert [len(layers) for layers in StepProgram(config).layout.layers_by_chunk.values()] == [3, 3, 3, 1]
    counts, alone = counts_of(config), counts_of(config.replace(mesh="dp=1"))
    assert 4 * counts.flops == pytest.approx(alone.flops, rel=1e-4)
    assert counts.bytes("all_gather", "pp") == counts.bytes("reduce_scatter", "pp") == 2 * 4 * 336 * 32
    assert counts.bytes("all_reduce", "pp") < 200


def test_a_tied_embedding_cannot_be_the_first_stages_alone():
    with pytest.raises(InputError, match=r"parallel\.tables=ends or split would work"):
        small_config("pp=2", "model.tied=true parallel.tables=first")


@pytest.mark.slow
def test_with_many_micro_batches_no_gradient_waits_for_a_weight_pass():
    settings = "parallel.schedule=dualpipe_v model.experts=4 model.layers=4 train.micro_batch=1"
    few, many = (small_config("pp=2", f"{settings} train.global_batch={rows}") for rows in (15, 16))
    assert few.table_for(15).splits_backward and not many.table_for(16).splits_backward
    assert_matches(many)
