"""The race's trials, really run: on CPUs, with Pallas interpreted and the ragged exchange emulated."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.job.team import ALONE
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.pallas_attention import PallasAttention
from jaxtrain.kernels.ragged_dot import RaggedDot
from jaxtrain.methods import attention, racing, rule
from jaxtrain.methods.lineup import Lineup
from jaxtrain.methods.trial import Trial
from jaxtrain.parallel.expert.exchange import Exchange
from tests.layouts import small_config
from tests.parallel.ragged_emulation import emulated, ragged_all_to_all_as_documented  # noqa: F401

pytestmark = pytest.mark.slow
SEGMENTS = np.array([[1] * 5 + [2] * 9 + [0] * 2, [1] * 16])


def trial_of(mesh, settings=""):
    config = small_config(mesh, f"model.init_std=0.1 {settings}")
    return Trial(config, jax.devices()[: config.mesh.devices], lambda: SEGMENTS)


def results(trial, lineup):
    return trial.lower(lineup).compile()(*trial.inputs)


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [("tp=2,ep=2,pp=2", "parallel.zero=3"), ("cp=2,ep=2", "train.precision=bf16 train.recompute=full")],
)
@pytest.mark.sampled(every=2)
def test_right_methods_agree_in_every_result(mesh, settings):
    trial = trial_of(mesh, f"model.experts=4 {settings}")
    others = Lineup(PallasAttention(interpret=True), RaggedDot("xla"), Exchange(ragged=True), tp_overlap=True)
    others = dataclasses.replace(others, unroll=True)
    found, expected = results(trial, others), results(trial, Lineup())
    assert {"output", "input gradient", "gradient of layers.attention.q"} < set(found)
    assert all(jnp.abs(each).max() > 0 for each in expected.values())
    assert trial.disagreement(found, expected) is None


def test_an_exchange_whose_gradients_are_nan_only_at_large_sizes_is_found(monkeypatch):
    def poisoned(rows, *others, **axis):
        arrived = emulated(rows, *others, **axis)
        return arrived * jnp.nan if rows.shape[1] == 32 and len(rows) > 100 else arrived

    monkeypatch.setattr(jax.lax, "ragged_all_to_all", poisoned)
    trial = trial_of("ep=2", "model.experts=4")
    assert "is not finite" in trial.disagreement(
        results(trial, Lineup(exchange=Exchange(ragged=True))), results(trial, Lineup())
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda mask: mask._replace(documents=None),
        lambda mask: mask._replace(window=dataclasses.replace(mask.window, size=jnp.minimum(mask.window.size, 3))),
    ],
    ids=["documents", "the one layer with no window"],
)
def test_the_trial_has_the_runs_own_shapes_documents_and_windows(spoil):
    shapes = set()

    @dataclasses.dataclass(frozen=True)
    class Spoilt(BlockwiseAttention):
        def forward(self, q, k, v, mask, options):
            shapes.add(q.shape)
            return super().forward(q, k, v, spoil(mask), options)

    trial = trial_of("dp=1", "model.layers=6 model.sliding_window=3 model.global_layers=[4] train.micro_batch=4")
    assert "is off by" in trial.disagreement(results(trial, Lineup(Spoilt())), results(trial, Lineup()))
    assert shapes == {(4, 16, 4, 8)}


def test_kernels_that_cannot_run_are_reported_and_passed_over(monkeypatch):
    """This is a CPU, so a GPU's methods really fail, unless they are interpreted."""
    real = attention.build
    monkeypatch.setattr(
        attention, "build", lambda name, it: PallasAttention(True) if name == "pallas" else real(name, it)
    )
    monkeypatch.setattr(racing, "gpus_of", lambda *_: rule.Gpus(9.0))
    config = small_config("dp=1", "train.precision=bf16 model.experts=4 model.hidden=64 model.mlp=64")
    race = racing.race_of(config, jax.devices()[:1], lambda: SEGMENTS, ALONE)
    race.run(timed=False, kept={})
    assert (race.lineup.attention.name, race.lineup.grouped_matmul.name) == ("pallas", "loop")
    assert [notice.split("(")[0] for notice in race.notices] == [
        "For attention, cudnn does not run here ",
        "For grouped matmul, mosaic does not run here ",
    ]
