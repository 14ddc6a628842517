"""An export in 16 bits is refused if it would lose much of the training. Whole adapters can always be exported."""

import re
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

from jaxtrain import convert
from jaxtrain.checkpoints.folders import list_checkpoints
from jaxtrain.config import load_config
from tests.engine.saved_runs import Bench, contents, flip_byte
from tests.families.published import stored_weights
from tests.huggingface_models import save_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("published"), dtype=torch.bfloat16)
    return folder


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "source")


def moved(out, size, *settings, step=1):
    """Saves the run's first weights, with noise of this size on each that trains."""
    bench, draw = Bench(*settings, shape=()), np.random.default_rng(step)
    with bench.open(out) as run:
        state = run.restore()[0]
        for name in bench.program.trained:
            state.weights[name] += size * draw.standard_normal(state.weights[name].shape, np.float32)
        run.save(state, bench.progress(step))
    return out


def export(run, capsys, *flags):
    """The exit status, and the share that was printed."""
    shutil.rmtree(run.parent / "out", ignore_errors=True)
    status = convert.main([str(run), "--out", str(run.parent / "out"), "--dtype", "bf16", *flags])
    assert (run.parent / "out").exists() == (status == 0)
    return status, int(re.findall(r"keeps (\d+)%", capsys.readouterr().err)[0]) / 100


def exact_share(run, source):
    convert.convert(run, run.parent / "exact")
    start, now = (stored_weights(load_config(f"model.init_from={it}").model) for it in (source, run.parent / "exact"))
    lost = sum(np.square(now[name].astype(ml_dtypes.bfloat16) - now[name]).sum() for name in now)
    return 1 - lost / sum(np.square(now[name] - start[name]).sum() for name in now)


def test_a_small_lora_update_is_refused_with_its_share(source, tmp_path, capsys):
    run = moved(tmp_path / "run", 1e-3, f"model.init_from={source}", "lora.rank=4")
    status, share = export(run, capsys)
    assert status == 2 and 0.3 < share < 0.7 and share == pytest.approx(exact_share(run, source), abs=0.05)
    assert export(run, capsys, "--allow-rounding") == (0, share)
    assert convert.main([str(run), "--out", str(tmp_path / "adapter"), "--dtype", "bf16", "--adapter"]) == 0
    assert export(run, capsys, "--dtype", "fp16")[1] > 0.9


@pytest.mark.parametrize(("size", "status"), [(2e-5, 2), (1e-2, 0)])
def test_a_full_update_is_measured_after_a_resume_and_without_the_source(source, tmp_path, capsys, size, status):
    run = moved(tmp_path / "run", size, f"model.init_from={source}")
    shutil.rmtree(source)
    moved(run, 0, run / "config.yaml", "model.init_from=null", step=2)
    assert export(run, capsys)[0] == status


def test_a_branchs_own_update_is_what_counts(source, tmp_path, capsys):
    parent = moved(tmp_path / "parent", 1e-2, f"model.init_from={source}")
    branch = moved(tmp_path / "branch", 2e-5, parent / "config.yaml", f"checkpoint.load={parent}")
    shutil.rmtree(parent)
    assert export(branch, capsys) == (2, 0)


def test_damage_to_the_optimizers_arrays_does_not_cost_the_adapters(source, tmp_path, capsys):
    bench = Bench(f"model.init_from={source}", "lora.rank=16", "lora.tokens=3", shape=(), mesh="dp=2")
    bench.save(run := tmp_path / "run", 1)
    convert.convert(run, tmp_path / "whole", adapter=True)
    adapter = safetensors.numpy.load_file(tmp_path / "whole/adapter_model.safetensors")

    def damage(array):
        row = np.asarray(array)[0, 0].tobytes()
        for file in (path for path in (list_checkpoints(run)[0] / "state").rglob("*") if path.is_file()):
            if row in (content := file.read_bytes()):
                flip_byte(file, content.index(row))

    state = bench.state(1)
    damage(state.optimizer[0].mu["layers.mlp.down.lora_a"])
    assert convert.main([str(run), "--out", str(tmp_path / "merged")]) == 2
    convert.convert(run, tmp_path / "rescued", adapter=True)
    rescued = safetensors.numpy.load_file(tmp_path / "rescued/adapter_model.safetensors")
    assert contents(tmp_path / "rescued").keys() == contents(tmp_path / "whole").keys()
    assert all(np.array_equal(rescued[name], values) for name, values in adapter.items())
    damage(state.weights["layers.mlp.down.lora_a"])
    assert convert.main([str(run), "--out", str(tmp_path / "damaged"), "--adapter"]) == 2
    assert "does not match its checksum" in capsys.readouterr().err
