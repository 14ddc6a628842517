"""What `ops.recur` and the stream refuse, and a hybrid through the commands."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxtrain import explain, generate, plan, planner, train, verify
from jaxtrain.analysis.counting import count
from jaxtrain.config import resolve
from jaxtrain.families import Family, register
from jaxtrain.families.registry import blueprint_of
from jaxtrain.model import Decoder, Embedding, Head, Layers
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.one_rule.packing_check import check_documents_stay_apart
from jaxtrain.parallel.traced import flops
from jaxtrain.sampling.decodable import check_can_decode
from jaxtrain.step.program import StepProgram
from jaxtrain.viz.layouts.holdings import Device
from tests.families import hybrids
from tests.layouts import small_config
from tests.own_models.layers import Kit, config_of, family
from tests.own_models.test_one_rule import ONE_ROW, refusal
from tests.training import column

PLOVER = "model.family=plover model.layers=3 model.hidden=16 model.mlp=16 data.seq_len=16 train.global_batch=4"


def running_sum(state, starts, x, decay=0.5):
    def one_token(state, token):
        return (jnp.where(token[0][:, None], 0, state * decay) + token[1],) * 2

    state, out = lax.scan(one_token, 0 * x[:, 0] if state is None else state, (starts.T, x.swapaxes(0, 1)))
    return state, out.swapaxes(0, 1)


def with_step(call):
    family("recurring", lambda sizes: Kit(sizes, lambda m, x, ops: m.through_mlp(x, ops, lambda up: call(m, up, ops))))


@pytest.mark.parametrize(
    ("call", "refused"),
    [
        (lambda m, x, ops: ops.recur(running_sum, [x], [m.gain]), {}),
        (
            lambda m, x, ops: ops.recur(lambda state, starts, x: running_sum(state, starts & False, x), [x]),
            {"packing": "must start afresh wherever `starts`"},
        ),
        (
            lambda m, x, ops: ops.recur(lambda state, starts, x: running_sum(None, starts, x), [x]),
            {"decoding": "carry all that it needs"},
        ),
        (
            lambda m, x, ops: ops.recur(lambda *given: running_sum(*given, m.gain[...]), [x]),
            {"cp": "Give `ops.recur` every array and weight that has heads"},
        ),
        (
            lambda m, x, ops: ops.recur(lambda state, starts, x: running_sum(state, starts, x.cumsum(2)), [x]),
            {"cp": "mixes heads in the step", "tp": "mixes heads or MLP columns"},
        ),
        (
            lambda m, x, ops: ops.recur(running_sum, [x.reshape(*x.shape[:2], -1, 4).sum(3)]).repeat(4, 2),
            {"both": "gives `ops.recur` 3 heads on each `tp` rank"},
        ),
        (lambda m, x, ops: ops.recur(lambda *given: given[2], [x]), {"everything": "must return its state, and one"}),
        (lambda m, x, ops: ops.recur(running_sum, [x[..., 0]]), {"everything": "takes arrays of [rows, tokens, heads"}),
    ],
)
def test_exactly_what_a_step_breaks_is_refused(call, refused):
    with_step(call)
    config = config_of("recurring")
    found = {"everything": refusal(resolve, config)}
    if not found["everything"]:
        found |= {axis: refusal(resolve, config_of("recurring", f"{axis}=2", ONE_ROW)) for axis in ("tp", "cp")}
        found["both"] = not (found["tp"] or found["cp"]) and refusal(resolve, config_of("recurring", "tp=2,cp=2"))
        found["packing"] = refusal(check_documents_stay_apart, config)
        found["decoding"] = refusal(check_can_decode, blueprint_of(config.model), 16)
    messages = {what: message for what, message in found.items() if message}
    assert messages.keys() == refused.keys() and all(refused[it] in messages[it] for it in refused), messages


def test_a_carried_value_must_keep_its_heads_in_order():
    def joins_two(m, stream, ops):
        (up,) = ops.project_in(stream[0], m.up)
        return stream[0], jnp.concatenate([up, up], -1)

    class Carrying(Kit):
        def __call__(self, stream, ops):
            return joins_two(self, stream, ops)

    class First(hybrids.Fold):
        def __call__(self, stream):
            return stream[0]

    def build(sizes):
        ends = {"embed": Embedding(sizes), "final_norm": First(sizes), "head": Head(sizes)}
        layers = Layers(Carrying(sizes, joins_two), sizes.model.layers)
        return Decoder(enter=lambda x, zeros: (x, zeros("mlp", 2 * sizes["mlp"])), layers=layers, **ends)

    register(Family("carrying", build))
    resolve(config_of("carrying", "cp=2"))
    assert "separate values of the stream" in refusal(resolve, config_of("carrying", "tp=2"))


def test_a_step_counts_once_toward_mfu_though_backward_runs_it_again():
    def multiplies(state, starts, x):
        return None, (x.reshape(*x.shape[:2], -1, 4) @ jnp.ones((4, 4))).reshape(x.shape) ** 2

    with_step(lambda m, x, ops: ops.recur(multiplies, [x]))
    config, step = resolve(config_of("recurring")), 2 * 24 * 4
    needed = 6 * 67 * 16 + 2 * (6 * 2 * 16 * 24 + 2 * step)
    assert flops.model_flops_per_token(config.model, 0, length=16) == needed
    assert flops.hardware_flops_per_token(config.model, 0, "none", length=16) == needed + 2 * step


def test_the_planner_and_explain_count_the_same():
    config = small_config("dp=2,tp=2", "model.family=plover model.layers=5 model.pattern=R")
    assert planner.predict(config).flops == pytest.approx(count(StepProgram(config).trace_step().jaxpr).flops)


@pytest.mark.slow
def test_a_hybrid_trains_resumes_on_another_mesh_and_generates(tmp_path, capsys):
    run = [*PLOVER.split(), "optimizer.schedule=constant", "optimizer.warmup_steps=1", "checkpoint.every=2"]
    whole, parts = (["--out", str(tmp_path / name)] for name in ("whole", "parts"))
    assert train.main([*run, "train.steps=4", *whole]) == 0
    assert train.main([*run, "train.steps=2", "--mesh", "tp=2,pp=2", "parallel.schedule=interleaved", *parts]) == 0
    assert train.main([*run, "train.steps=4", "--mesh", "dp=2,cp=2", "parallel.zero=3", *parts]) == 0
    np.testing.assert_allclose(column(tmp_path / "parts", "loss"), column(tmp_path / "whole", "loss"), rtol=1e-5)
    capsys.readouterr()
    replies = []
    for name in ("whole", "parts"):
        assert generate.main([str(tmp_path / name), "--prompt", "Once", "--temperature", "0", "--json"]) == 0
        replies.append(json.loads(capsys.readouterr().out))
    assert replies[0]["text"] == replies[1]["text"] != ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (plan, "--gpus 8"),
        (verify, "--mesh pp=2 train.precision=fp8"),
        (explain, "--mesh dp=2,cp=2 train.offload=both"),
    ],
)
@pytest.mark.sampled(every=3)
def test_the_other_commands_take_it(command, arguments):
    assert command.main([*PLOVER.split(), *arguments.split()]) == 0


def test_the_pictures_show_each_value_of_the_stream_and_keys_only_where_there_are_any():
    held = Device(Layout(small_config("tp=2,pp=2", "model.family=plover model.layers=7")), 3).activations()
    assert (
        held["between blocks (x)"].stored["seq"]
        == held["between blocks (values)"].stored["kv_heads"]
        == (range(8, 16),)
    )
    assert held["keys, values"].stored["layer"] == (range(5, 7),) and held["keys, values"].shape[0] == 3
