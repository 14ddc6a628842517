import json

import pytest

from jaxtrain.analysis import gpu_devices
from jaxtrain.analysis.gpu_schedule import GpuProgram, Traffic
from jaxtrain.engine.gpu_target import TargetReport, compile_for
from jaxtrain.errors import InputError
from tests.layouts import small_config

MESH = {"pp": 2, "dp": 2, "tp": 2}
DP = "replica_groups=mesh['pp'=2,'dp'=2,'tp'=2] {'dp'}"
GEMM = 'custom-call(%x, %x), custom_call_target="__cublas$lt$matmul"'
HLO = f"""HloModule step, is_scheduled=true

%light (p: bf16[8]) -> bf16[8] {{
  %p = bf16[8]{{0}} parameter(0)
  ROOT %negated = bf16[8]{{0}} negate(%p)
}}

%wrapped (q: f32[2]) -> f32[2] {{
  %q = f32[2]{{0}} parameter(0)
  ROOT %sum = f32[2]{{0}} all-reduce(%q), replica_groups=[4,2]<=[2,4]T(1,0), to_apply=%light
}}

%layer (x: bf16[8]) -> bf16[8] {{
  %x = bf16[8]{{0}} parameter(0)
  %hidden = ((bf16[8]{{0}}), bf16[16]{{0}}) all-gather-start(%x), {DP}
  %product = (bf16[8]{{0}}, s8[64]{{0}}) {GEMM}
  %hidden.done = bf16[16]{{0}} all-gather-done(%hidden)
  %bare = ((bf16[8]{{0}}), bf16[16]{{0}}) all-gather-start(%x), {DP}
  %small = bf16[8]{{0}} fusion(%x), kind=kLoop, calls=%light
  %bare.done = bf16[16]{{0}} all-gather-done(%bare)
  ROOT %blocking = bf16[4]{{0}} reduce-scatter(%x), replica_groups={{{{0,1,2,3}},{{4,5,6,7}}}}, to_apply=%light
}}

%stack (y: bf16[8]) -> bf16[8] {{
  %y = bf16[8]{{0}} parameter(0)
  ROOT %layers = bf16[8]{{0}} while(%y), body=%layer, backend_config={{"known_trip_count":{{"n":"10"}}}}
}}

ENTRY %main (z: bf16[8], w: f32[2]) -> f32[2] {{
  %z = bf16[8]{{0}} parameter(0)
  %w = f32[2]{{0}} parameter(1)
  %send = (bf16[8]{{0}}, bf16[8]{{0}}) collective-permute-start(%z), source_target_pairs={{{{0,4}},{{4,0}}}}
  %maybe = bf16[8]{{0}} while(%z), body=%stack, metadata={{op_name="step/trips_3.0/while/body/trips_0.5/while"}}
  %send.done = bf16[8]{{0}} collective-permute-done(%send)
  %later = ((f32[2]{{0}}), f32[2]{{0}}) async-start(%w), calls=%wrapped
  ROOT %later.done = f32[2]{{0}} async-done(%later), calls=%wrapped
}}
"""


def test_traffic_is_weighed_by_trips_and_hidden_only_by_matmuls():
    schedule = GpuProgram(HLO, MESH)
    assert schedule.traffic() == [
        Traffic("all_gather", ("dp",), count=10, bytes=320, overlapped_bytes=160),
        Traffic("reduce_scatter", ("dp", "tp"), count=5, bytes=80, overlapped_bytes=0),
        Traffic("ppermute", ("pp",), count=1, bytes=16, overlapped_bytes=16),
        Traffic("all_reduce", ("pp",), count=1, bytes=8, overlapped_bytes=0),
    ]
    assert schedule.matmul_types() == {"bf16"}


def test_a_report_says_when_it_does_not_fit():
    report = TargetReport("h100", 8, "pallas", 60 << 30, 20 << 30, 72 << 30, [], GpuProgram(HLO, MESH).traffic(), [])
    text, document = "\n".join(report.lines()), json.loads(json.dumps(report.to_json()))
    assert "80.00 GiB, which does not fit" in text and "during 42%" in text
    assert document["fits"] is False and document["overlapped_fraction"] == 176 / 424


def test_asks_for_the_cuda_extra(monkeypatch):
    monkeypatch.setattr(gpu_devices, "has_cuda_plugin", lambda: False)
    with pytest.raises(InputError, match="cuda extra"):
        compile_for(small_config(), "h100")
    with pytest.raises(InputError, match="Did you mean h100"):
        compile_for(small_config(), "h10")


def test_the_users_xla_flags_win(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_a=false --noxla_b")
    flags = {"xla_a": "true", "xla_b": "true", "xla_c": "false", "xla_d": "300"}
    assert gpu_devices.compiler_options(flags) == {"xla_c": False, "xla_d": 300}
