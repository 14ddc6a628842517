"""Damaged configs, sweep files and cluster profiles: the right settings, or a quick error that says where."""

import random
import re
from pathlib import Path

import pytest
import yaml

from jaxtrain.config import load_config, read_saved_config, resolve, to_yaml
from jaxtrain.config.load import SECTIONS
from jaxtrain.errors import InputError
from jaxtrain.experiments.sweep_file import read_sweep
from jaxtrain.files.reading.yaml_file import dump_yaml, parse_yaml
from jaxtrain.planner import load_cluster
from jaxtrain.settings.messages import fields_of
from jaxtrain.settings.run import Config
from tests.data.damage import CASES, capped, misshapen, outcomes

STORED = Path(__file__).parents[1] / "released" / "stored"
CONFIG = """\
mesh: dp=2,pp=2
model: {preset: tiny, layers: 4, rope_scaling: {type: linear, factor: 2}}
data:
  train: [{path: /a, weight: 2}, {path: /b, weight: 1, name: b}]
  eval: {c: /c}
  phases:
    - {step: 5, global_batch: 16, weights: {a: 1, b: 0}}
  skip_steps: [3, 7-9]
train:
  steps: 100
  global_batch: 8
  profile_steps: 2-3
  freeze: [embed]
optimizer:
  lr: 1e-3
checkpoint: {load: run@3}
"""


def read_config(path):
    config = resolve(load_config(path))
    assert read_saved_config(config.model_dump(mode="json")) == config
    return config


READERS = {
    "run.yaml": (CONFIG, read_config),
    "sweep.yaml": ((STORED / "sweep.yaml").read_text() + "grid: {parallel.zero: [0, 1]}\n", read_sweep),
    "profile.yaml": ((STORED / "profile.yaml").read_text(), load_cluster),
}
# The layers of a config are checked together, so there an error names the key.
KEYS = ["unknown key", "mesh", "would work", *SECTIONS]


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_named_or_read_as_another_parser_reads_it(tmp_path, name):
    text, read = READERS[name]
    (path := tmp_path / name).write_text(text)
    read(path)
    for case, found in outcomes(path, lambda: read(path), 30, [name, *KEYS * (name == "run.yaml")]):
        if found and name == "run.yaml":
            steps = ((yaml.load(path.read_bytes(), yaml.BaseLoader) or {}).get("train") or {}).get("steps")
            assert found.train.steps == (int(float(steps)) if steps else None), case


@pytest.mark.parametrize("name", READERS)
def test_a_value_of_the_wrong_shape_is_refused_or_taken(tmp_path, name):
    (text, read), draw, path, refused = READERS[name], random.Random(0), tmp_path / name, 0
    path.write_text(text)
    read(path)
    whole = parse_yaml(text, name)
    for _ in range(25 * CASES):
        path.write_text(dump_yaml(misshapen(whole, draw)))
        with capped(path.read_text()):
            try:
                read(path)
            except InputError as error:
                refused += 1
                assert any(word in str(error) for word in [name, *KEYS]), error
    assert refused > 10


WHOLE_NUMBERS = [
    key
    for key, field in fields_of(Config)
    if key.count(".") == 1
    and re.match(r"(typing.Optional\[)?(typing.Annotated\[)?(<class ')?int\b", str(field.annotation))
]


@pytest.mark.parametrize("key", [*WHOLE_NUMBERS, "train.epochs"])
def test_every_size_has_a_limit(key):
    with capped(key), pytest.raises(InputError, match=rf"{key}=1e\+?30: the limit is [\d,]+\."):
        load_config(f"{key}=1e30")


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=1", "train.global_batch=1e7 train.micro_batch=1"),
        ("pp=64", "train.global_batch=99991 parallel.schedule=interleaved"),
        ("dp=2", "train.global_batch=1e6 data.seq_len=1e6"),
        ("dp=1,pp=99999", ""),
        ("dp=999999999", ""),
    ],
)
def test_a_step_that_is_too_large_is_refused_with_a_value_that_works(mesh, settings):
    config = load_config(*settings.split(), mesh=mesh)
    with pytest.raises(InputError, match="limit") as error:
        resolve(config)
    works = re.search(r"(\S+) would work", str(error.value))[1]
    resolve(load_config(*settings.split(), works, mesh=mesh) if "." in works else load_config(mesh=works))


@pytest.mark.parametrize("key", [key for key, field in fields_of(Config) if field.default == ()])
def test_null_empties_a_list(key):
    assert load_config(f"{key}=null").train.steps is None


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u3000", "\u200b"])
@pytest.mark.parametrize(
    "line", ["__seed: 1", " _seed: 1", "  seed:_1", "  seed: _1", "  seed_: 1", "  seed: 1_", "_", "  freeze: [a,_b]"]
)
def test_a_space_that_yaml_does_not_take_for_one_is_named_with_its_line(tmp_path, line, space):
    (path := tmp_path / "run.yaml").write_text(
        f"train:\n  steps: 3\n{line.replace('_', space)}\n  epochs: null\n", "utf-8"
    )
    with pytest.raises(InputError, match=rf"run\.yaml, line 3: holds U\+{ord(space):04X}"):
        load_config(path)


def test_parsing_stops_at_the_limit_on_values(monkeypatch):
    monkeypatch.setattr("jaxtrain.files.reading.yaml_file.MAX_VALUES", 100)
    with capped("a long list"), pytest.raises(InputError, match=r"a\.yaml: holds more than 100 values"):
        parse_yaml("- 1\n" * 250_000, "a.yaml")


def test_a_setting_may_be_longer_than_a_files_name():
    assert len(load_config(f"data.skip_steps={list(range(1, 400, 2))}").data.skip_steps) == 200


def test_such_a_space_is_text_inside_a_value_or_a_comment(tmp_path):
    (path := tmp_path / "run.yaml").write_text(
        '#\xa0a\ndata:  # b\xa0\n  train: /c\xa0d\n  text_field: "e\xa0"\n', "utf-8"
    )
    config = load_config(path)
    assert (config.data.train, config.data.text_field) == ("/c\xa0d", "e\xa0")
    path.write_text(to_yaml(config), "utf-8")
    assert read_saved_config(path) == config
