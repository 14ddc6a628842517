import signal
import subprocess
import sys

import pytest

from jaxtrain.checkpoints.export_folder import check_is_free, filling
from jaxtrain.convert import convert
from jaxtrain.errors import InputError
from tests.engine.saved_runs import Bench

KILLED = """
import os, pathlib, sys
from jaxtrain.checkpoints.export_folder import filling
rename, moves = pathlib.Path.rename, iter(range(int(sys.argv[2])))
pathlib.Path.rename = lambda *both: os.kill(os.getpid(), 9) if next(moves, None) is None else rename(*both)
with filling(pathlib.Path(sys.argv[1]), "config.json") as staging:
    for name in ("config.json", "old-1.safetensors", "old-2.safetensors"):
        (staging / name).touch()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    Bench().save(out := tmp_path_factory.mktemp("run"), 1)
    return out


@pytest.mark.parametrize("moved", [0, 2])
def test_a_killed_export_starts_again_and_leaves_nothing_of_the_first(run, tmp_path, moved):
    out = tmp_path / "model"
    assert subprocess.run([sys.executable, "-c", KILLED, out, str(moved)]).returncode == -signal.SIGKILL
    assert len(list(out.glob("old-*"))) == moved and not (out / "config.json").exists()
    (out / "notes.txt").touch()
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        convert(run, out)
    (out / "notes.txt").unlink()
    convert(run, out)
    convert(run, tmp_path / "unbroken")
    assert {path.name for path in out.iterdir()} == {path.name for path in (tmp_path / "unbroken").iterdir()}


def test_an_export_that_is_under_way_is_left_alone(tmp_path):
    with filling(tmp_path, "config.json") as staging:
        (staging / "config.json").touch()
        with pytest.raises(InputError, match="another export"), filling(tmp_path, "config.json"):
            pass
    with pytest.raises(InputError, match=r"holds config\.json"):
        check_is_free(tmp_path)


@pytest.mark.parametrize(
    "name", [".unfinished-thesis/chapter.tex", ".unfinished-export/notes.txt", "old-1.safetensors"]
)
def test_a_file_that_is_named_like_a_leftover_stays(run, tmp_path, name):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path, "2"])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        convert(run, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_file_that_appears_during_an_export_stays(tmp_path):
    with pytest.raises(InputError, match="is not empty"), filling(tmp_path, "config.json") as staging:
        (staging / "config.json").touch()
        (tmp_path / "config.json").write_text("mine")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"config.json": "mine"}
