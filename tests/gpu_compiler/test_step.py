"""What XLA's GPU compiler makes of the step."""

import math

import pytest

from jaxtrain.analysis import counting, gpu_devices
from jaxtrain.analysis.gpu_schedule import GpuProgram
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.gpu_target import compile_for, compile_unrun
from jaxtrain.errors import InputError
from jaxtrain.methods import rule
from jaxtrain.step.program import StepProgram

SMALL = "model.layers=2 model.heads=4 model.kv_heads=2 model.vocab=256 train.global_batch=8"


def small_config(mesh="dp=1", settings=""):
    """`tests.layouts` needs PyTorch, which this environment lacks."""
    return resolve(load_config(*SMALL.split(), *settings.split(), mesh=mesh))


def test_the_gpu_compiler_multiplies_fp8_and_moves_the_bytes_that_were_traced():
    sizes = "model.hidden=256 model.mlp=512 model.vocab=256 data.seq_len=256 train.micro_batch=2"
    config = small_config("dp=2,cp=2", f"{sizes} parallel.zero=3 train.precision=fp8")
    report, traced = compile_for(config, "h100"), counting.count(StepProgram(config).trace_step().jaxpr)
    assert {"f8e4m3fn", "f8e5m2"} <= set(report.matmul_types)
    assert report.fits and report.attention == "cudnn"
    for kind in ("all_gather", "reduce_scatter", "ppermute"):
        moved = sum(row.bytes for row in report.collectives if row.kind == kind and "cp" in row.axes)
        assert moved == pytest.approx(traced.bytes(kind, "cp"), rel=0.1)


@pytest.mark.parametrize(
    ("mesh", "settings", "axis"),
    [
        ("cp=16", "model.preset=llama3-8b data.seq_len=262144", "cp"),
        ("dp=4,tp=2", "model.preset=llama3-8b train.recompute=selective train.micro_batch=2", "dp"),
        ("dp=16,tp=4", "model.preset=llama3-70b train.recompute=full train.micro_batch=2", "dp"),
        # Sends share a stream with all other collectives, so they hide only under layers that have none.
        ("dp=2,pp=4", "model.preset=llama3-8b train.recompute=full parallel.zero=1", "pp"),
    ],
)
def test_by_time_the_gpu_compiler_hides_rings_zeros_transfers_and_those_between_stages(mesh, settings, axis):
    config = resolve(load_config("parallel.zero=3", "train.micro_batch=1", *settings.split(), mesh=mesh))
    kinds = ("all_gather", "reduce_scatter") if axis == "dp" else ("ppermute",)
    transfers = compile_for(config, "h100").estimate.to_json()["transfers"]
    for kind in kinds:
        (row,) = (row for row in transfers if (row["kind"], tuple(row["axes"])) == (kind, (axis,)))
        assert row["exposed_seconds"] < 0.2 * row["seconds"], kind


def test_a_layers_last_gradient_is_reduced_under_the_next_layer():
    settings = "model.preset=llama3-405b model.layers=12 train.global_batch=2048 train.micro_batch=2"
    layout = "train.recompute=full parallel.zero=3 parallel.zero_group=512"
    report = compile_for(resolve(load_config(*settings.split(), *layout.split(), mesh="dp=1024")), "h100")
    # To shift a collective by one trip, XLA takes the first trip out of the loop.
    assert report.program.count("loop_peel") > 0


def test_what_is_offloaded_leaves_the_gpu():
    sizes = "model.hidden=256 model.mlp=512 model.layers=16 data.seq_len=1024 train.micro_batch=4"
    sizes += " train.precision=bf16 train.recompute=full"
    plain, offloaded = (
        compile_for(small_config(settings=f"{sizes} train.offload={it}"), "h100") for it in ("none", "both")
    )
    assert offloaded.state_bytes == pytest.approx(plain.state_bytes / 3, rel=0.02)
    # The inputs of all layers but the two at work.
    assert plain.temp_bytes - offloaded.temp_bytes >= 13 * 4 * 1024 * 256 * 2


def test_saved_values_are_not_copied_when_the_last_backward_runs_apart():
    settings = "model.preset=gpt-oss-20b train.precision=fp8 data.seq_len=4096 train.global_batch=16"
    layout = "train.micro_batch=1 train.recompute=selective parallel.zero=1"
    report = compile_for(resolve(load_config(*settings.split(), *layout.split(), mesh="tp=2,ep=8")), "h100")
    # They take 6.3 GiB of 19, and a copy would take as much again.
    assert report.temp_bytes < 22 * 2**30


def test_fp8_gradients_stay_in_fp8_without_cublas_fast_sums():
    config = small_config("dp=1", "model.hidden=256 model.mlp=512 data.seq_len=256 train.precision=fp8")
    program = compile_for(config, "h100").program
    calls = [line for line in program.splitlines() if '"__cublas$lt$matmul$f8"' in line]
    exact = [line for line in calls if "HIGHEST" in line]
    assert len(calls) > len(exact) >= 2 * 4
    assert all(("transpose(jvp" in line) == (line in exact) for line in calls)


def test_the_ragged_exchange_has_32_updates_a_peer():
    """XLA gives each update one block of threads."""
    sizes = "model.experts=16 model.hidden=256 model.mlp=256 data.seq_len=512 train.precision=bf16"
    report = compile_for(small_config("ep=8", f"{sizes} parallel.exchange=ragged"), "h100")
    schedule = GpuProgram(report.program, {"ep": 8})
    exchanges = [op for op in schedule.instructions.values() if op.opcode == "ragged-all-to-all-start"]
    assert exchanges and {math.prod(schedule.operands(op)[2].shape) for op in exchanges} == {8 * 32}


@pytest.mark.parametrize(("key", "kernels"), [("train.attention", 3), ("train.grouped_matmul", 9)])
def test_tokamaxs_kernels_compile_in_a_step(key, kernels, monkeypatch):
    pytest.importorskip("tokamax")
    sizes = "model.experts=4 model.hidden=256 model.head_dim=64 model.mlp=256 data.seq_len=512 train.precision=bf16"
    config = small_config("dp=1", f"{sizes} train.attention=blockwise train.grouped_matmul=loop {key}=tokamax")
    with pytest.raises(InputError, match=f"{key}=auto would work"):
        compile_for(config, "h100")
    devices = gpu_devices.described_devices("h100", 1)
    monkeypatch.setattr("jax.extend.backend.get_default_device", lambda: devices[0])
    lineup = rule.usual_lineup(rule.contests_of(config, rule.Gpus(9.0)))
    program = compile_unrun(StepProgram(config, devices, lineup), {}).as_text()
    assert program.count('custom_call_target="mosaic_gpu') >= kernels


@pytest.mark.parametrize("preset", ["qwen3.5-9b", "nemotron3-nano"])
def test_the_fused_recurrences_compile_under_cp_and_are_priced(preset):
    settings = f"model.preset={preset} model.layers=2 model.vocab=256 train.global_batch=2 data.seq_len=1024"
    parts = compile_for(resolve(load_config(*settings.split(), mesh="cp=2")), "h100").estimate.to_json()["parts"]
    assert parts["fused recurrences"] > 0
