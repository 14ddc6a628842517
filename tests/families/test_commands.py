"""A family of the user's own in the commands, the examples as they are run, and what is refused."""

import json
import os
import subprocess
import sys

import pytest
from flax import nnx

import jaxtrain
from jaxtrain.config import load_config, read_saved_config, resolve, to_yaml
from jaxtrain.errors import InputError
from jaxtrain.families import Family, register
from jaxtrain.model import weight
from tests.families.own import EXAMPLES, decoder
from tests.training import SMALL, column

IMPORT = ["--import", str(EXAMPLES / "heron.py")]
HERON = ["model.family=heron", "model.local_window=5", *SMALL]
ROOT = EXAMPLES.parent


def python(folder, *arguments, code=0, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, *path)))}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def command(folder, *arguments, **more):
    return python(folder, "-m", "jaxtrain", *arguments, **more)


@pytest.mark.slow
def test_the_example_family_trains_resumes_on_another_mesh_and_generates(tmp_path):
    saving = [*IMPORT, *HERON, "checkpoint.every=3"]
    command(tmp_path, "train", *saving, "--out", "whole")
    command(tmp_path, "train", *saving, "train.steps=3", "--mesh", "dp=2,tp=2", "--out", "parts")
    command(tmp_path, "train", *saving, "--mesh", "pp=2", "--out", "parts")
    assert column(tmp_path / "parts", "loss") == pytest.approx(column(tmp_path / "whole", "loss"), abs=1e-5)
    generate = ["generate", "parts", "--prompt", "def ", "--max-tokens", "9", "--json"]
    assert len(json.loads(command(tmp_path, *generate, *IMPORT))["ids"]) > 0
    assert "--import" in command(tmp_path, *generate, code=2)
    assert "names no model type" in command(tmp_path, "convert", "parts", "--out", "hf", *IMPORT, code=2)


@pytest.mark.slow
def test_an_entry_point_registers_a_family_and_planning_touches_no_device(tmp_path):
    (info := tmp_path / "birds-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: birds\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jaxtrain.families]\nheron = heron\n")
    code = """from jaxtrain.plan import main
from jaxtrain.job import xla
main(["model.preset=heron-7b", "--gpus", "8", "--json"])
assert not xla.has_started()"""
    assert json.loads(python(tmp_path, "-c", code, path=[tmp_path, EXAMPLES]))["layouts"][0]["fits"]


@pytest.mark.slow
def test_the_example_script_runs_until_its_callback_stops_it(tmp_path):
    small = [setting for setting in SMALL if setting.startswith(("model.", "data.", "train.global"))]
    printed = python(tmp_path, EXAMPLES / "own_training.py", *small, "optimizer.lr=0.02", "train.steps=100")
    *earlier, last = column(tmp_path / "runs/own-training", "loss")
    assert last < 3.5 <= min(earlier) and f"stopped at step {len(earlier) + 1}," in printed


def test_the_example_is_short_and_no_file_of_the_package_names_it():
    assert len((EXAMPLES / "heron.py").read_text().splitlines()) < 100
    sources = (ROOT / jaxtrain.__name__).rglob("*.py")
    assert [path for path in sources if "heron" in path.read_text().lower()] == []


def test_a_familys_own_keys_are_checked_saved_and_read_back(tmp_path):
    config = resolve(load_config("model.family=heron", "model.local_window=7")).replace(model={"layers": 3})
    (path := tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(path) == read_saved_config(path) == config
    assert (config.model.preset, config.model.local_window) == ("heron-tiny", 7)


@pytest.mark.parametrize(
    ("settings", "message", "works"),
    [
        ("model.family=hreon", "Did you mean heron", "model.family=heron"),
        ("model.family=heron model.local_windw=3", "Did you mean model.local_window", "model.family=heron"),
        ("model.family=heron model.qk_norm=true", "no effect in model.family=heron", "model.qk_norm=false"),
        ("model.family=heron model.sliding_window=8", "no effect in model.family=heron", "model.sliding_window=null"),
        ("model.family=gpt-oss model.out_bias=true", "no effect in model.family=gpt-oss", "model.out_bias=false"),
        ("model.family=gemma model.out_bias=true", "no effect in model.family=gemma", "model.out_bias=false"),
        ("model.global_layers=[1]", "no effect in model.family=llama", "model.global_layers=[]"),
    ],
)
def test_a_key_that_the_family_lacks_or_never_reads_is_refused(settings, message, works):
    with pytest.raises(InputError, match=message) as error:
        load_config(*settings.split())
    if "no effect" in message:
        assert f"{works} would work" in str(error.value)
        load_config(*settings.split(), works)


class Counting(nnx.Module):
    def __init__(self, sizes):
        self.norm = nnx.BatchNorm(sizes["hidden"], rngs=sizes.rngs)


class Misspelt(nnx.Module):
    def __init__(self, sizes):
        self.up = weight(sizes, "hiden mlp")


@pytest.mark.parametrize(
    ("layer", "message"), [(Counting, "layers.norm.mean is a BatchStat"), (Misspelt, "Did you mean hidden")]
)
def test_a_module_that_cannot_work_is_named(layer, message):
    register(Family("faulty", lambda sizes: decoder(sizes, layer(sizes))))
    with pytest.raises(InputError, match=message):
        resolve(load_config("model.family=faulty"))
