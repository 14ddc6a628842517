import re
import shlex

import pytest

from jaxtrain import planner
from jaxtrain.cli import config_from, run_parser
from jaxtrain.config import load_config, resolve
from jaxtrain.errors import InputError


def config_of(settings, mesh=None):
    return load_config(*settings.split(), mesh=mesh)


def pasted(command, gpus):
    """What `train` makes of a printed command."""
    words = shlex.split(command)
    assert words[:2] == ["jaxtrain", "train"]
    return resolve(config_from(run_parser("train", None).parse_intermixed_args(words[2:])), gpus)


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ("model.preset=tiny", 1),
        ("model.preset=tiny model.layers=7 train.global_batch=18", 6),
        ("model.preset=llama3-8b train.precision=fp8 optimizer.name=muon", 8),
        ("model.preset=llama3-8b data.seq_len=131072 train.global_batch=8", 64),
        ("model.preset=llama3-70b train.global_batch=480", 120),
        ("model.preset=llama3-70b parallel.schedule=dualpipe_v parallel.zero_group=2", 128),
        ("model.preset=qwen3-30b-a3b", 32),
    ],
)
def test_every_printed_command_trains_the_predicted_layout(settings, gpus):
    for run in (None, settings.split()):
        found = planner.plan(config_of(settings), gpus, top=4, run=run)
        assert found.rows
        assert [row.step_time_s for row in found.rows] == sorted(row.step_time_s for row in found.rows)
        for row in found.rows:
            assert row.fits
            assert pasted(row.command, gpus) == row.config


def test_no_layout_tried_by_hand_beats_the_plan():
    config = config_of("model.preset=llama3-8b")
    best = planner.plan(config, 16, top=1).best
    by_hand = [
        planner.predict(config.replace(mesh, parallel={"zero": zero}, train={"recompute": again, "micro_batch": size}))
        for mesh in ("dp=16", "dp=8,tp=2", "dp=4,tp=2,pp=2", "dp=8,cp=2")
        for zero in (1, 3)
        for again in ("selective", "full")
        for size in (1, 2)
    ]
    assert best.step_time_s <= min(row.step_time_s for row in by_hand if row.fits)
    assert not all(row.fits for row in by_hand)


def test_offloading_moves_memory_to_the_host_at_the_price_of_its_copies():
    run = "model.preset=llama3-8b parallel.zero=3 train.micro_batch=2 train.recompute=full"
    plain, state, inputs = (
        planner.predict(config_of(f"{run} train.offload={what}", "dp=8"))
        for what in ("none", "optimizer", "activations")
    )
    assert (plain.host_bytes, plain.time["host"]) == (0, 0)
    assert (state.host_bytes, state.memory["optimizer"]) == (plain.memory["optimizer"], 0)
    assert state.time["host"] == pytest.approx(2 * state.host_bytes / 50e9)
    # Each of 32 layers saves its input: 2 rows of 8,192 × 4,096 in bf16.
    assert inputs.host_bytes == 32 * 2 * 8192 * 4096 * 2 == plain.memory["activations"] - inputs.memory["activations"]


def test_offloaded_moments_still_need_room_for_the_update():
    run = "model.preset=llama3-8b parallel.zero=0 data.seq_len=128 train.micro_batch=1"
    plain, offloaded = (planner.predict(config_of(f"{run} train.offload={it}", "dp=8")) for it in ("none", "optimizer"))
    assert offloaded.peak_gib > 0.95 * plain.peak_gib


def test_the_search_offloads_only_where_that_gains():
    assert {row.config.train.offload for row in planner.plan(config_of("model.preset=llama3-1b"), 8).rows} == {"none"}
    run = "model.preset=llama3-70b lora.rank=16"
    best, without = (planner.plan(config_of(f"{run} {more}"), 8, top=1).best for more in ("", "train.offload=none"))
    assert best.step_time_s < without.step_time_s / 1.03
    assert pasted(best.command, 8).train.offload == best.shown_settings["offload"] != ""


def test_given_settings_are_held_fixed():
    config = config_of("model.preset=llama3-8b parallel.zero=2 train.recompute=full", "tp=4")
    found = planner.plan(config, 32, top=3)
    assert {(row.config.mesh.tp, row.config.parallel.zero, row.config.train.recompute) for row in found.rows} == {
        (4, 2, "full")
    }
    assert "Held fixed, as given: tp=4 parallel.zero=2 train.recompute=full" in str(found)


def test_a_micro_batch_suits_every_step_of_a_batch_ramp():
    config = load_config({"train": {"global_batch": 12}, "data": {"phases": [{"step": 9, "global_batch": 32}]}})
    assert 4 % planner.plan(config, 1, "h100", top=1).best.config.micro_batch == 0


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ("model.preset=llama3-70b", 8, "Nothing fits.*--gpus 32"),
        ("model.preset=llama3-8b parallel.zero=0 train.micro_batch=512", 8, "leaving train.micro_batch to"),
        ("model.preset=llama3-8b train.pad_batch=false", 37, "No mesh.*pad_batch.*--gpus 32; or .*global_batch=518"),
    ],
)
def test_when_nothing_fits_the_advice_does(settings, gpus, expected):
    config = config_of(settings)
    with pytest.raises(InputError, match=expected) as caught:
        _ = planner.plan(config, gpus, "h100", top=1).best
    for count in re.findall(r"--gpus (\d+)", str(caught.value)):
        assert planner.plan(config, int(count), top=1).rows
    for setting in re.findall(r"or (\w+\.\w+=\w+)", str(caught.value)):
        assert planner.plan(config_of(f"{settings} {setting}"), gpus, top=1).rows


def predict(mesh, settings="", cluster="h100"):
    return planner.predict(config_of(f"model.preset=llama3-8b train.micro_batch=1 {settings}", mesh), cluster)


def test_each_zero_stage_shards_one_more_part():
    held = [predict("dp=8", f"parallel.zero={zero}").memory for zero in range(4)]
    parameters = 8_030_261_248
    assert [held[0][part] for part in ("master_weights", "optimizer", "gradients")] == [
        bytes_each * parameters for bytes_each in (4, 8, 4)
    ]
    for zero, part in enumerate(("optimizer", "gradients", "working_weights")):
        assert held[zero][part] / held[zero + 1][part] == pytest.approx(8, rel=0.01)


def test_the_bottleneck_is_named():
    assert "tensor-parallel" in predict("tp=32").bottleneck
    assert "idle" in predict("pp=16", "train.global_batch=8").bottleneck
    assert "(dp)" in predict("dp=512", "parallel.zero=3", "playbook-slow").bottleneck
    assert predict("dp=8").bottleneck.startswith("compute")


def test_idle_time_is_the_simulators_and_counts_spare_layers():
    even = predict("pp=4", "train.global_batch=16 model.vocab=256").time
    assert even["idle"] / even["compute"] == pytest.approx(3 / 16, rel=0.02)
    uneven = predict("pp=4", "train.global_batch=16 model.vocab=256 model.layers=29").time
    assert uneven["idle"] + uneven["compute"] == pytest.approx(even["idle"] + even["compute"], rel=0.01)


def test_more_gpus_take_fewer_days_and_more_gpu_hours():
    table = planner.scaling(config_of("model.preset=llama3-8b train.tokens=1e12"), counts=[1, 16, 2048])
    none, few, many = table.rows
    assert (none.best, few.efficiency) == (None, 1)
    assert few.gpu_hours == pytest.approx(1e12 / few.best.tokens_per_s_per_gpu / 3600)
    assert few.days == pytest.approx(few.gpu_hours / 16 / 24)
    assert many.days < few.days
    assert many.gpu_hours > few.gpu_hours


def test_dpo_takes_two_more_forward_passes_of_which_one_is_the_references():
    plain, dpo = (
        planner.scaling(config_of(f"model.preset=llama3-1b train.tokens=1e9 {objective}"), counts=[1]).rows[0]
        for objective in ("", "train.objective=dpo train.dpo_beta=0.2")
    )
    forward = dpo.best.step_time_s / plain.best.step_time_s - 1
    assert 0.25 < forward < 0.4
    assert dpo.days / plain.days == pytest.approx(1 + 2 * forward)


def test_the_scaling_law_gives_its_authors_own_choice():
    # DeepSeek LLM 7B: 2T tokens, at 9.4M tokens a step and a learning rate of 4.2e-4.
    config = config_of("model.preset=playbook-8b model.layers=30 model.mlp=11008")
    law = planner.suggest_hyperparameters(config, 2e12)
    assert (law.batch_tokens, law.lr) == (pytest.approx(9.4e6, rel=0.05), pytest.approx(4.2e-4, rel=0.05))
    assert "extrapolation" in law.validity
    assert "outside" in planner.suggest_hyperparameters(load_config()).validity


def test_a_plan_shows_every_setting_and_what_it_rests_on():
    settings = "model.preset=llama3-8b train.precision=fp8 parallel.zero_group=2 parallel.context=all_gather"
    text = str(planner.plan(config_of(f"{settings} parallel.schedule=interleaved", "cp=2,pp=2"), 16, top=1))
    for shown in ("in groups of 2", "interleaved ×", "all_gather"):
        assert all(shown in line for line in text.splitlines() if re.match(r"1\.? ", line))
    assert "Predicted, not measured" in text and "data sheet for the H100" in text
    assert "MFU is of the fp8 peak, 1,979 TFLOP/s" in text


def test_a_pick_near_the_memory_limit_says_how_to_check_it():
    config = config_of("model.preset=llama3-1b")
    roomy = planner.plan(config, 1, "h200", top=1)
    assert roomy.best.peak_gib < 0.8 * 139.7 and "--compile" not in str(roomy)
    tight = roomy.cluster.replace(gpu={"memory_gib": 1.05 * roomy.best.peak_gib, "usable_memory": 1})
    assert "within 10% of the memory limit" in str(planner.plan(config, 1, tight, top=1))


def test_a_much_faster_batch_nearby_is_pointed_out():
    model = "model.preset=llama3-1b data.seq_len=4095"
    awkward = planner.plan(config_of(f"{model} train.global_batch=17"), 8, top=1)
    assert "train.global_batch=16 would be" in str(awkward)
    followed = planner.plan(config_of(f"{model} train.global_batch=16"), 8, top=1)
    assert followed.best.tokens_per_s_per_gpu == awkward.to_json()["faster_batch"]["tokens_per_s_per_gpu"]
    assert followed.best.tokens_per_s_per_gpu > 1.1 * awkward.best.tokens_per_s_per_gpu
    assert followed.faster_batch is None


def test_a_job_on_part_of_a_node_never_uses_the_network():
    slow = planner.load_cluster("h100").replace(network={"cross_gbps": 1})
    assert predict("dp=6", "train.global_batch=6", slow).time == predict("dp=6", "train.global_batch=6").time


def test_a_name_stays_text_in_a_notebook():
    cluster = planner.load_cluster("h100").replace(name="<script>")
    found = planner.plan(load_config(), 2, cluster, top=1)
    for shown in (found, found.best, planner.scaling(load_config(), cluster, counts=[1])):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()
