import dataclasses
import subprocess
import sys
import types

import jax.numpy as jnp
import pytest

from jaxtrain.errors import InputError
from jaxtrain.kernels.attention import NO_WINDOW, Options, Use
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.pallas_attention import PallasAttention
from jaxtrain.methods import attention, libraries, rule
from jaxtrain.methods.attention_check import disagreement
from jaxtrain.methods.racing import gpus_of
from jaxtrain.parallel.expert.exchange import Exchange
from tests.layouts import small_config

MANY_ROWS = "data.seq_len=65536 train.micro_batch=8"
WIDE = "model.experts=64 model.hidden=128 model.mlp=64 train.precision=bf16 train.global_batch=64"


def usual(*uses, capability=9.0, named="auto", deterministic=False):
    contest = rule.narrowed(attention.contest(uses, capability, deterministic), named)
    return contest.usual[0].name, list(contest.notices)


@dataclasses.dataclass(frozen=True)
class Faulty:
    """The portable kernel with one of the faults that a fused kernel could have."""

    fault: str
    name: str = "faulty"

    def forward(self, q, k, v, mask, options):
        mask = mask._replace(documents=None) if self.fault == "crosses documents" else mask
        options = options._replace(soft_cap=None) if self.fault == "has no cap" else options
        if self.fault == "sees one key more":
            mask = mask._replace(window=dataclasses.replace(mask.window, size=mask.window.size + 1))
        if self.fault == "takes one window for all layers" and mask.window:
            mask = mask._replace(window=dataclasses.replace(mask.window, size=min(mask.window.sizes)))
        out, lse = BlockwiseAttention().forward(q, k, v, mask, options)
        return out * (jnp.nan if self.fault == "nan" else 1), lse

    def backward(self, q, k, v, mask, options, out, lse, d_out):
        if self.fault == "uses its own log-sum-exp":
            lse = self.forward(q, k, v, mask, options)[1]
        return BlockwiseAttention().backward(q, k, v, mask, options, out, lse, d_out)


@pytest.mark.parametrize(
    "use, capability, name",
    [
        (Use("bfloat16", 128, 128), 9.0, "cudnn"),
        (Use("float16", 64, 64), 9.0, "cudnn"),
        (Use("bfloat16", 128, 128, True), 9.0, "cudnn"),
        (Use("float32", 128, 128), 9.0, "pallas"),
        (Use("bfloat16", 20, 20), 9.0, "pallas"),
        (Use("bfloat16", 128, 128), 8.0, "cudnn"),
        (Use("bfloat16", 128, 128, True), 8.0, "pallas"),
        (Use("bfloat16", 256, 256), 8.0, "pallas"),
        (Use("bfloat16", 192, 128, True, windows=(128, NO_WINDOW)), 9.0, "cudnn"),
        (Use("bfloat16", 128, 128, options=Options(soft_cap=50.0)), 9.0, "pallas"),
        (Use("bfloat16", 128, 20), 9.0, "pallas"),
        (Use("bfloat16", 128, 64), 8.0, "pallas"),
        (Use("bfloat16", 128, 128, windows=(128,)), 8.0, "cudnn"),
        (Use("bfloat16", 128, 128, True, rows=16, length=8192, heads=127), 9.0, "cudnn"),
        (Use("bfloat16", 128, 128, True, rows=16, length=8192, heads=128), 9.0, "pallas"),
    ],
)
def test_auto_takes_the_fastest_that_serves_every_call_of_the_model(use, capability, name):
    assert usual(Use("bfloat16", 64, 64), use, capability=capability) == (name, [])


@pytest.mark.parametrize("capability, name", [(8.0, "pallas"), (9.0, "pallas"), (10.0, "cudnn")])
def test_a_deterministic_run_avoids_a_backward_that_stores_every_score(capability, name):
    assert usual(Use("bfloat16", 128, 128), capability=capability, deterministic=True) == (name, [])


def test_a_jax_without_triton_is_named_and_never_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setitem(sys.modules, "jaxtrain.kernels.pallas_attention", None)
    assert usual(Use("bfloat16", 64, 64, True))[0] == "cudnn"
    name, (notice,) = usual(Use("bfloat16", 64, 64, options=Options(None, 50)))
    assert name == "blockwise" and "Triton backend" in notice and "cudnn takes no soft cap" in notice


def test_says_when_no_fused_kernel_applies():
    name, (notice,) = usual(Use("bfloat16", 512, 512))
    assert name == "blockwise" and "model.head_dim=512" in notice


@pytest.mark.parametrize(
    "use, capability, cause",
    [
        (Use("float32", 64, 64), 9.0, "train.precision=bf16"),
        (Use("bfloat16", 64, 64, True), 8.0, "data.packing=false"),
        (Use("bfloat16", 20, 20), 9.0, "model.head_dim=20"),
    ],
)
def test_a_named_kernel_is_never_replaced(use, capability, cause):
    with pytest.raises(InputError, match=f"train.attention=cudnn .*{cause}.*train.attention=auto"):
        usual(use, capability=capability, named="cudnn")


@pytest.mark.parametrize(
    "setting", ["train.attention=pallas", "train.grouped_matmul=mosaic", "parallel.exchange=ragged"]
)
def test_a_cpu_refuses_a_gpus_method(setting):
    with pytest.raises(InputError, match=f"{setting} needs a GPU.*=auto would work"):
        rule.contests_of(small_config("ep=2", f"model.experts=4 {setting}"), None)


def test_tokamax_competes_only_where_it_is_installed_and_is_never_the_rule(monkeypatch):
    config = small_config("dp=1", WIDE)
    monkeypatch.setattr(libraries, "lacks_tokamax", lambda: None)
    for contest in rule.contests_of(config, rule.Gpus(9.0)):
        assert "tokamax" in {it.name for it in contest.methods} - {it.name for it in contest.usual}
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "tokamax", None)
    assert "tokamax" not in {it.name for each in rule.contests_of(config, rule.Gpus(9.0)) for it in each.methods}
    with pytest.raises(InputError, match="needs the tokamax extra"):
        rule.contests_of(config.replace(train={"attention": "tokamax"}), rule.Gpus(9.0))


@pytest.mark.parametrize(
    ("capability", "mesh", "settings", "kernel", "method", "notice"),
    [
        ("9.0", "ep=8", "", "mosaic", Exchange(), None),
        ("9.0", "ep=8", "train.deterministic=true", "mosaic", Exchange(), None),
        ("9.0", "ep=8", "parallel.exchange=ragged train.grouped_matmul=loop", "loop", Exchange(ragged=True), None),
        ("8.0", "ep=8", "", "loop", Exchange(), "needs a Hopper GPU"),
        ("9.0", "ep=8", "train.precision=fp32", "loop", Exchange(), "needs train.precision=bf16"),
        ("9.0", "ep=8", "train.precision=fp8", "mosaic", Exchange(), "run in bf16"),
        ("9.0", "ep=2,tp=2", "", "mosaic", Exchange(), None),
        ("9.0", "ep=64", "", "mosaic", Exchange(node_ranks=8), None),
        ("9.0", "ep=64", "model.top_k=1", "mosaic", Exchange(), None),
        ("9.0", "ep=64", "parallel.exchange=ragged", "mosaic", Exchange(ragged=True), None),
        ("9.0", "dp=2,ep=4,cp=2", "", "mosaic", Exchange(), None),
        ("9.0", "ep=8,cp=2", "", "mosaic", Exchange(node_ranks=4), None),
        ("9.0", "ep=8,cp=2,tp=4", "", "mosaic", Exchange(), None),
        ("9.0", "dp=4,ep=2,cp=3", "data.seq_len=24", "mosaic", Exchange(), None),
    ],
)
def test_the_experts_get_the_fastest_methods_that_apply(capability, mesh, settings, kernel, method, notice):
    config, kind = small_config(mesh, f"{WIDE} {settings}"), {"platform": "gpu", "compute_capability": capability}
    gpus = [types.SimpleNamespace(process_index=index // 8, **kind) for index in range(config.mesh.devices)]
    contests = rule.contests_of(config, gpus_of(config, gpus))
    lineup = rule.usual_lineup(contests)
    assert (lineup.grouped_matmul.name, lineup.exchange) == (kernel, method)
    assert [notice in each for contest in contests for each in contest.notices] == [True] * bool(notice)


@pytest.mark.parametrize(
    "settings, names",
    [
        ("", ["off", "on", "unsplit"]),
        ("parallel.tp_overlap=true", ["on"]),
        ("parallel.tp_overlap=false", ["off"]),
        ("data.seq_len=65536 model.hidden=1024 model.mlp=4096", ["off", "on", "unsplit"]),
        (f"{MANY_ROWS} model.hidden=1024 model.mlp=2048 train.precision=bf16", ["on", "unsplit", "off"]),
        ("parallel.tp_overlap=unsplit", ["unsplit"]),
    ],
)
def test_the_overlap_is_raced_only_if_it_is_unset_and_usual_where_there_is_much_to_hide(settings, names):
    assert [it.name for it in rule.contests_of(small_config("tp=2", settings), rule.Gpus(9.0))[-1].methods] == names


@pytest.mark.parametrize(
    "rows, is_loop", [("", False), (f"{MANY_ROWS} model.hidden=4096 model.mlp=4096", True), (MANY_ROWS, False)]
)
def test_in_fp8_only_kernels_of_one_precision_race(rows, is_loop):
    contest = rule.contests_of(small_config("dp=1", f"{WIDE} train.precision=fp8 {rows}"), rule.Gpus(9.0))[1]
    assert {method.name == "loop" for method in contest.methods} == {is_loop}


@pytest.mark.slow
@pytest.mark.parametrize("fault, part", [("crosses documents", "output"), ("uses its own log-sum-exp", "gradient")])
def test_the_trial_finds_faults(fault, part):
    assert part in disagreement(Faulty(fault), Use("bfloat16", 16, 16, many_documents=True))


@pytest.mark.slow
def test_the_trial_passes_pallas_on_packed_documents():
    assert disagreement(PallasAttention(interpret=True), Use("bfloat16", 16, 16, many_documents=True)) is None


def test_a_cpu_run_does_not_import_pallas():
    code = """import sys
from jaxtrain.config import load_config, resolve
from jaxtrain.step.program import StepProgram
StepProgram(resolve(load_config()))
sys.exit("jax.experimental.pallas" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault, asked, occasion",
    [
        ("has no cap", {"options": Options(0.01, 50.0)}, "output"),
        ("sees one key more", {"windows": (1000,)}, "under a window of 5"),
        ("takes one window for all layers", {"windows": (40, 90)}, "under a window of 90"),
    ],
)
def test_the_trial_covers_the_options_in_use(fault, asked, occasion):
    assert occasion in disagreement(Faulty(fault), Use("bfloat16", 8, 8, **asked))


def test_cudnn_is_left_out_where_its_offsets_would_overflow():
    def usual(rows):
        use = Use("bfloat16", 128, 128, True, rows=rows, length=2**17, heads=64, kv_heads=8)
        return rule.narrowed(attention.contest([use], 9.0, deterministic=False), "auto").usual[0].name

    assert (usual(1), usual(2) == "cudnn") == ("cudnn", False)
