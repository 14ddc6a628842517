"""The GPU check at tiny sizes on the CPU. `make gpu-rehearse` adds JAX 0.11.2, real wheels and no network."""

import importlib.util
import json
import subprocess
import sys
import zipfile

import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import hazards, job, machine, twins, wheels
from benchmarks.gpu_check.parts import PARTS, Job
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import Runner
from jaxtrain.kernels import fp8
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention


def parts_in(path):
    return json.loads(path.read_text())["parts"]


@pytest.fixture
def jobs_in_this_process(monkeypatch):
    """Spares each job the seconds that it takes to import JAX, and the peer its C++ compiler."""

    def run(self, each, part, seconds):
        context = job.Context(str(self.report.path), part, str(self.scratch), self.rehearsal, self.changes)
        job.run(each.function, context, each.arguments)

    monkeypatch.setattr(Runner, "_run", run)
    monkeypatch.setattr("torch.compile", lambda function, **options: function)


@pytest.mark.slow
@pytest.mark.parametrize(
    "part, expected",
    [
        ("train", "jaxtrain train"),
        ("sizes", "second deterministic run"),
        ("memory", "a step that fills the GPU"),
        ("lora", "LoRA"),
        ("libraries", "cudnn grouped matmul, 4 experts, 64 × 32 × 16"),
        ("links", "jaxtrain train with ep"),
        ("kernels", "FP8 matmul, tile scales, beside the CPU's"),
        ("step", "jaxtrain over torch.compile"),
        ("fp8", "fp8 over bf16"),
        ("experts", "bf16"),
        ("hybrids", "Qwen3.5"),
        ("sampling", "portable decoding, 1 at a time"),
        ("rates", "blockwise attention, 4 documents a row, head 16"),
    ],
)
@pytest.mark.sampled(every=4)
def test_each_part_runs(part, expected, tmp_path, jobs_in_this_process):
    assert command.main(["--rehearse", "--out", str(tmp_path / "out.json"), part]) == 0
    results = parts_in(tmp_path / "out.json")[part]["results"]
    has_triton = importlib.util.find_spec("jax.experimental.pallas.triton")
    absent = ("cudnn", "cuDNN", "mosaic", "tokamax") + (() if has_triton else ("pallas",))
    assert expected in results
    assert all((result["status"] == "skipped") == name.startswith(absent) for name, result in results.items())


@pytest.mark.slow
def test_a_kernel_that_ignores_documents_fails(tmp_path, monkeypatch, jobs_in_this_process):
    class Leaky(BlockwiseAttention):
        def forward(self, q, k, v, mask, options):
            return super().forward(q, k, v, mask._replace(documents=None), options)

    monkeypatch.setattr(machine, "attention_kernel", lambda name, use: Leaky())
    monkeypatch.setitem(twins.RING_CASES, "cudnn", [])
    monkeypatch.setitem(PARTS, "kernels", PARTS["kernels"][:1])
    assert command.main(["--rehearse", "--out", str(tmp_path / "out.json"), "kernels"]) == 1
    (result,) = parts_in(tmp_path / "out.json")["kernels"]["results"].values()
    assert result["status"] == "failed" and result["errors"]["out"] > 0.1


def test_sums_that_are_cut_short_show_as_shrinkage(monkeypatch):
    assert abs(hazards.shrinkage(1024, 32)) < hazards.MOST_SHRINKAGE
    exact = fp8._gradient_dot
    monkeypatch.setattr(fp8, "_gradient_dot", lambda *operands, **how: exact(*operands, **how) * 0.98)
    assert hazards.shrinkage(1024, 32) == pytest.approx(0.02, abs=0.004)


def test_a_broken_job_stops_nothing_and_earlier_parts_are_kept(tmp_path, monkeypatch):
    def run(part, jobs, limit):
        return Runner(Report(tmp_path / "out.json"), tmp_path, True, []).run_part(part, jobs, limit, {})

    (hanging := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 60\n")
    hanging.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", str(hanging))
        assert not run("late", [Job("absent.slow")], 0.01)
    assert not run("broken", [Job("absent.first"), Job("absent.second")], 300)
    assert run("alone", [Job("absent.peer", is_peer=True)], 300)
    found = {
        name: [r["status"] for r in part["results"].values()] for name, part in parts_in(tmp_path / "out.json").items()
    }
    assert found == {"late": ["timed out"], "broken": ["failed", "failed"], "alone": ["skipped"]}


def test_bad_arguments_are_refused_and_nothing_is_overwritten(tmp_path, capsys):
    (other := tmp_path / "other.json").write_text('{"mine": 1}')
    assert command.main(["--out", str(other)]) == 2
    assert other.read_text() == '{"mine": 1}' and "Name a new file" in capsys.readouterr().err
    assert command.main(["--out", str(tmp_path / "new.json"), "--wheels", str(tmp_path / "none")]) == 2
    assert "not a folder with .whl files" in capsys.readouterr().err


def write_wheel(folder, name, *needs):
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {n}" for n in needs)]
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")
        wheel.writestr(f"{name}.py", "")


@pytest.mark.slow
def test_only_what_the_machine_lacks_is_installed(tmp_path, monkeypatch):
    if subprocess.run([sys.executable, "-m", "pip", "--version"], capture_output=True, check=False).returncode:
        pytest.skip("this environment has no pip")
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["numpy", "jax<0.1", "outer", "lost>=2"]')
    monkeypatch.setattr(wheels, "PYPROJECT", tmp_path / "pyproject.toml")
    write_wheel(tmp_path, "outer", "inner", "optional; extra == 'more'")
    for name in ("inner", "optional", "numpy", "lost"):
        write_wheel(tmp_path, name)
    warnings = wheels.install(tmp_path, tmp_path / "private")
    assert {file.stem for file in (tmp_path / "private").glob("*.py")} == {"outer", "inner"}
    assert [warning.split()[0] for warning in warnings[:-1]] == ["jax<0.1", "lost>=2"]


def test_a_package_list_may_come_from_freeze_or_list(tmp_path):
    (tmp_path / "have").write_bytes(
        b"\xef\xbb\xbfPyYAML==6.0\r\n# note\r\nml_dtypes   0.5.1\r\nrich @ file:///x\r\nflax"
    )
    found = wheels.read_package_list(tmp_path / "have")
    assert found == {"pyyaml": "6.0", "ml-dtypes": "0.5.1", "rich": None, "flax": None}
