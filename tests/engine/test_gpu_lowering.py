"""The whole step with the fused kernels, with no GPU and no CUDA plugin: lowered for CUDA, or interpreted."""

import re

import pytest

from jaxtrain.engine.verification import compare
from jaxtrain.kernels.pallas_attention import PallasAttention
from jaxtrain.methods import rule
from jaxtrain.methods.lineup import Lineup
from jaxtrain.step.program import StepProgram
from tests.layouts import answer_of, awkward_batch, random_weights, small_config
from tests.reference_model import reference_answer

CUDNN, TRITON = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}, {"__gpu$xla.gpu.triton"}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]


@pytest.fixture(autouse=True)
def cpus_stand_for_h100s(monkeypatch):
    """Newer JAX asks the mesh's devices which GPU Triton should target."""
    try:
        from jax._src import gpu_info
    except ImportError:
        return
    monkeypatch.setitem(gpu_info.registry, "cpu", lambda: gpu_info.get_gpu_info_from_version(gpu_info.GpuVersion.H100))


def lowered_for_cuda(config):
    kernel = rule.usual_lineup(rule.contests_of(config, rule.Gpus(9.0))).attention
    return StepProgram(config, lineup=Lineup(kernel)).trace_step().lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "mesh, settings, kernels, operand",
    [
        ("dp=2,cp=2", "train.precision=bf16 data.packing=false parallel.zero=3 train.recompute=full", CUDNN, "bf16"),
        ("dp=2,tp=2,cp=2,pp=2,ep=2", "train.precision=fp16 model.experts=4 parallel.zero=3", CUDNN, "f16"),
        ("cp=2", "train.precision=fp32", TRITON, "f32"),
        ("dp=1", "train.precision=bf16 model.sliding_window=5 model.global_layers=[1]", CUDNN, "bf16"),
        (
            "dp=1",
            "train.precision=bf16 model.family=gemma model.attention_cap=5 model.sliding_window=5",
            TRITON,
            "bf16",
        ),
        ("tp=2,pp=2", "train.precision=fp8 parallel.schedule=zero_bubble data.packing=false", CUDNN, "f8E5M2"),
    ],
)
def test_the_step_lowers_for_cuda(mesh, settings, kernels, operand):
    text = lowered_for_cuda(small_config(mesh, settings))
    assert set(re.findall(r'custom_call @"?(__(?:cudnn|gpu)[\w$.]+)', text)) == kernels
    assert f"x{operand}>" in text
    assert "callback" not in text


def test_pallas_in_a_ring_matches_one_device():
    config = small_config("cp=2", "data.seq_len=48 train.global_batch=3 model.layers=1")
    program = StepProgram(config, lineup=Lineup(PallasAttention(interpret=True, blocks=(16, 8))))
    batch, weights = awkward_batch(config), random_weights(config)
    found = compare("pallas", answer_of(program, batch, weights), reference_answer(config.model, weights, batch))
    assert found.ok, str(found)
