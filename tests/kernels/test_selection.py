import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import pytest

from jaxtrain.errors import InputError
from jaxtrain.kernels import selection
from jaxtrain.kernels.attention import NO_WINDOW, Options, Use
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.pallas_attention import PallasAttention
from jaxtrain.kernels.selection import disagreement


def choose_attention(requested, platform, dtype, head_dim, many_documents, *more, **named):
    uses = [Use(dtype, head_dim, head_dim, many_documents)]
    return selection.choose_attention(requested, platform, uses, *more, **named)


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


@pytest.fixture(autouse=True)
def forget_trials():
    selection._try_out.cache_clear()
    yield
    selection._try_out.cache_clear()


@pytest.mark.parametrize(
    "platform, dtype, head_dim, many_documents, name",
    [
        ("cpu", "bfloat16", 128, False, "blockwise"),
        ("gpu", "bfloat16", 128, False, "cudnn"),
        ("cuda", "float16", 64, False, "cudnn"),
        ("gpu", "bfloat16", 128, True, "cudnn"),
        ("gpu", "float32", 128, False, "pallas"),
        ("gpu", "bfloat16", 20, False, "pallas"),
    ],
)
def test_auto_takes_the_fastest_that_applies(platform, dtype, head_dim, many_documents, name):
    kernel, notices = choose_attention("auto", platform, dtype, head_dim, many_documents, check=False)
    assert (kernel.name, notices) == (name, [])


@pytest.mark.parametrize(
    "head_dim, many_documents, name", [(128, False, "cudnn"), (128, True, "pallas"), (256, False, "pallas")]
)
def test_gpus_before_hopper_keep_the_triton_kernel(head_dim, many_documents, name):
    kernel, _ = choose_attention("auto", "gpu", "bfloat16", head_dim, many_documents, False, compute_capability=8.0)
    assert kernel.name == name


def test_a_jax_without_triton_is_named_and_never_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setitem(sys.modules, "jaxtrain.kernels.pallas_attention", None)
    assert choose_attention("auto", "gpu", "bfloat16", 64, True, check=False)[0].name == "cudnn"
    kernel, (notice,) = choose_attention("auto", "gpu", "float32", 64, True, check=False)
    assert kernel.name == "blockwise" and "Triton backend" in notice


def test_says_when_no_fused_kernel_applies():
    kernel, (notice,) = choose_attention("auto", "gpu", "bfloat16", 512, False)
    assert kernel.name == "blockwise" and "model.head_dim=512" in notice


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (("pallas", "cpu", "bfloat16", 64, False), "needs a GPU"),
        (("cudnn", "gpu", "float32", 64, False), "train.precision=bf16"),
        (("cudnn", "gpu", "bfloat16", 64, True, True, 8.0), "data.packing=false"),
        (("cudnn", "gpu", "bfloat16", 20, False), "model.head_dim=20"),
    ],
)
def test_a_named_kernel_is_never_replaced(arguments, cause):
    with pytest.raises(InputError, match=f"train.attention={arguments[0]} .*{cause}.*train.attention=auto"):
        choose_attention(*arguments)


@pytest.mark.slow
def test_kernels_that_cannot_run_are_reported_and_passed_over():
    # This is a CPU, so both really fail.
    kernel, notices = choose_attention("auto", "gpu", "bfloat16", 16, False)
    assert kernel.name == "blockwise"
    assert [notice.split()[1] for notice in notices] == ["cudnn", "pallas"]
    assert all("does not run here" in notice and "Using blockwise" in notice for notice in notices)
    with pytest.raises(InputError, match=r"train\.attention=cudnn does not run here"):
        choose_attention("cudnn", "gpu", "bfloat16", 16, False)


@pytest.mark.slow
def test_a_wrong_kernel_gives_way_to_one_that_agrees(monkeypatch):
    monkeypatch.setattr(selection, "_build", {"cudnn": Faulty("nan"), "pallas": PallasAttention(interpret=True)}.get)
    kernel, (notice,) = choose_attention("auto", "gpu", "bfloat16", 16, False)
    assert kernel.name == "pallas" and "cudnn attention kernel disagrees" in notice


@pytest.mark.slow
@pytest.mark.parametrize("fault, part", [("crosses documents", "output"), ("uses its own log-sum-exp", "gradient")])
def test_the_trial_finds_faults(fault, part):
    assert part in disagreement(Faulty(fault), Use("bfloat16", 16, 16, many_documents=True))


@pytest.mark.slow
def test_the_trial_passes_pallas_on_packed_documents():
    assert disagreement(PallasAttention(interpret=True), Use("bfloat16", 16, 16, many_documents=True)) is None


def test_a_cpu_run_does_not_import_pallas():
    code = """import sys
from jaxtrain.kernels.selection import choose_attention
choose_attention("auto", "cpu", [])
sys.exit("jax.experimental.pallas" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "use, capability, name",
    [
        (Use("bfloat16", 192, 128, True, windows=(128, NO_WINDOW)), 9.0, "cudnn"),
        (Use("bfloat16", 128, 128, options=Options(soft_cap=50.0)), 9.0, "pallas"),
        (Use("bfloat16", 128, 20), 9.0, "pallas"),
        (Use("bfloat16", 128, 64), 8.0, "pallas"),
        (Use("bfloat16", 128, 128, windows=(128,)), 8.0, "cudnn"),
    ],
)
def test_one_kernel_must_take_every_call_of_the_model(use, capability, name):
    kernel, notices = selection.choose_attention("auto", "gpu", [Use("bfloat16", 64, 64), use], False, capability)
    assert (kernel.name, notices) == (name, [])


def test_an_option_that_no_fused_kernel_takes_is_named_with_its_cost(monkeypatch):
    monkeypatch.setattr(selection, "has_triton", lambda: False)
    kernel, (notice,) = selection.choose_attention("auto", "gpu", [Use("bfloat16", 64, 64, options=Options(None, 50))])
    assert kernel.name == "blockwise" and "cudnn takes no soft cap" in notice and "23%" in notice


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
