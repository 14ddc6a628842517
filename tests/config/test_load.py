import csv
import subprocess
import sys
from pathlib import Path

import pytest

from jaxtrain import __main__ as entry
from jaxtrain import explain
from jaxtrain.config import MeshShape, load_config, read_saved_config, resolve, to_yaml
from jaxtrain.config.reference import reference
from jaxtrain.errors import InputError
from jaxtrain.families.registry import all_presets, blueprint_of

ROOT = Path(__file__).parents[2]
YAML = "# A run\nmesh: dp=2, tp=4\nmodel:\n  layers: 3\noptimizer:\n  lr: 1e-4\ntrain:\n  tokens: 2e9\ndata:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_as_people_save_it(tmp_path, encoding, newline):
    (path := tmp_path / "lr=1e-4 run.YML").write_text(YAML, encoding, newline=newline)
    config = load_config(str(path))
    assert (config.optimizer.lr, config.train.tokens, config.mesh) == (1e-4, 2_000_000_000, MeshShape(dp=2, tp=4))


def test_later_parts_override_earlier_ones(tmp_path):
    (path := tmp_path / "run.yaml").write_text(YAML)
    config = load_config(path, "train.steps=1e3", "train.recompute=none", "train.profile_steps=3-5", mesh="pp=2")
    assert (config.model.layers, config.mesh.pp, config.mesh.dp) == (3, 2, 1)
    assert (config.train.steps, config.train.tokens, config.train.profile_steps) == (1000, None, (3, 5))
    assert load_config(path, "model.preset=llama3-8b").model.layers == 32
    assert load_config("model.layers=2", "model.preset=llama3-8b").model.layers == 2
    assert load_config("model.hidden=256").model.head_dim == 32


@pytest.mark.parametrize("preset", all_presets())
def test_a_saved_config_reads_back_the_same(tmp_path, preset):
    rotates = not any(word in preset for word in ("kimi", "nemotron", "hybrid"))
    stretched = ["model.rope_scaling.factor=4"] * rotates
    config = resolve(load_config(f"model.preset={preset}", *stretched, mesh="dp=-1,tp=2"), 8)
    (path := tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(path) == read_saved_config(path) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lrr=1", "unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("train.step=3", "Did you mean train.steps?"),
        ("trian.steps=3", "Did you mean train.steps?"),
        ("steps=3", "Did you mean train.steps?"),
        ("model.preset=lama3-8b", "Did you mean llama3-8b?"),
        ("parallel.schedule=1f2b", "1f1b"),
        ("train.recompute=FULL", "train.recompute=full would work"),
        ("parallel.zero=4", "parallel.zero=1 would work"),
        ("optimizer.lr=nan", "finite"),
        ("train.steps=2.5", "train.steps=2.5"),
        ("train.steps=5 train.epochs=1", "Give only one"),
        ("model=3", "model is a section"),
        ("model.top_k=4", "no effect in a dense model"),
        ("model.experts=2 model.top_k=4", "model.top_k=2 would work"),
        ("model.hidden=100", "model.hidden=96 would work"),
        ("absent.yaml", "absent.yaml: No such file"),
        ("--mesh dp8", "'dp8' is not AXIS=SIZE. A mesh looks like dp=8,tp=8."),
        ("--mesh fsdp=2", "not one of the axes dp, tp, cp, pp, ep"),
        ("--mesh dp=0", "at least 1"),
        ("--mesh dp=2,dp=2", "given twice"),
        ("--mesh dp=-1,tp=-1", "only one axis"),
        ("--mesh tp=3", "tp=3 does not divide model.heads=8. tp=2 would work."),
        ("--mesh tp=64", "tp=8 would work"),
        ("--mesh dp=3", "train.global_batch=33 would work"),
        ("--mesh dp=4 train.micro_batch=3", "train.global_batch=36 would work"),
        ("--mesh cp=3", "data.seq_len=132 would work"),
        ("--mesh cp=16 parallel.context=ulysses", "cp=8 or parallel.context=ring would work"),
        ("--mesh ep=2", "model.experts=4"),
        ("--mesh ep=3 model.experts=8", "ep=2 would work"),
        ("--mesh dp=8 parallel.zero_group=3", "parallel.zero_group=2 would work"),
        ("--mesh dp=8 parallel.zero_group=2 parallel.zero=0", "no effect"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_a_value_that_works(capsys, arguments, message):
    assert explain.main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_a_device_count_that_does_not_match():
    with pytest.raises(InputError, match=r"needs 64 devices, but there are 16. --mesh dp=2,tp=8 would work"):
        resolve(load_config(mesh="dp=8,tp=8"), 16)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n\tsteps: 3", "line 2.*Indent with spaces"),
        (b"train:\n  steps: 3\ntrain:\n  seed: 1", "line 3: train is given twice"),
        (b"- steps", "found a list"),
        (b"train:\n  steps: true", "expected a number"),
        (b"version: 4", "Upgrade jaxtrain"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
        (b"# caf\xe9", "Save it as UTF-8"),
        (b"a: " + b"[" * 5000, "nested deeper"),
        (b"a: &a [*a]", "nested deeper"),
        (b"#" * 2**21, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (path := tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(path)


@pytest.mark.parametrize(
    ("preset", "billions"), [("llama3-70b", 70.55), ("mixtral-8x7b", 46.70), ("qwen3-30b-a3b", 30.53)]
)
def test_presets_have_their_published_sizes(preset, billions):
    assert blueprint_of(load_config(f"model.preset={preset}").model).parameter_count / 1e9 == pytest.approx(
        billions, abs=0.01
    )


def test_the_playbook_presets_match_its_table():
    if not (path := ROOT.parent / "shared/playbook/models.csv").exists():
        pytest.skip("the playbook's table is not beside the repository")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert len(rows) == 5
    for row in rows:
        model, parameters = load_config(f"model.preset={row.pop('model')}").model, row.pop("parameters")
        assert {key: str(getattr(model, key)) for key in row} == row
        assert blueprint_of(model).parameter_count == int(parameters)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_ready_configs_pass_every_check(path):
    config = resolve(load_config(path))
    assert config.micro_batch * config.micro_batches * config.mesh.batch_ranks == config.train.global_batch


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/configuration.md").read_text() == reference(), "run `make docs`"


@pytest.mark.slow
@pytest.mark.parametrize("name", entry.COMMANDS)
def test_help_needs_no_jax(tmp_path, name):
    command = [sys.executable, "-X", "importtime", "-m", "jaxtrain", name, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert done.stdout.startswith("usage:")
    assert "jax" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
