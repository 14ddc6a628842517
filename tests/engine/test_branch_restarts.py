"""A branch that has not saved yet starts again from the same weights, whatever its parent has done since."""

import shutil

import pytest

from jaxtrain.checkpoints.folders import list_checkpoints
from jaxtrain.errors import InputError
from jaxtrain.files.storage import place_of
from jaxtrain.files.storage.folder import Folder
from tests.engine.saved_runs import SUMMARY, Bench, assert_same, flip_byte, largest_file
from tests.storage.conftest import local_buckets  # noqa: F401


@pytest.fixture(scope="module")
def parent():
    return Bench("checkpoint.keep=1")


@pytest.fixture(scope="module")
def saved(parent, tmp_path_factory):
    parent.save(out := tmp_path_factory.mktemp("parent"), 2)
    return out


@pytest.fixture
def runs(saved, tmp_path, monkeypatch):
    shutil.copytree(saved, tmp_path / "parent")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kept_as", ["links", "a copy"])
def test_the_parent_trains_on_and_deletes_the_step(kept_as, parent, runs, monkeypatch):
    if kept_as == "a copy":
        monkeypatch.setattr(Folder, "link", lambda *arguments: False)
    branch = Bench("checkpoint.load=parent")
    branch.restore("branch")
    assert largest_file(runs / "branch/checkpoints").stat().st_nlink == (2 if kept_as == "links" else 1)
    parent.save("parent", 4)
    assert_same(Bench(f"checkpoint.load={runs}/parent", "optimizer.lr=1").restore("branch")[0], parent.state(2))
    assert_same(branch.restore("branch")[0], parent.state(2))
    shutil.rmtree("parent")
    (runs / "deeper").mkdir()
    assert_same(branch.restore(moved := (runs / "branch").rename("deeper/branch"))[0], parent.state(2))
    branch.save(moved, 1)
    assert [path.name for path in (moved / "checkpoints").iterdir()] == ["step_00000001"]


@pytest.mark.usefixtures("local_buckets")
def test_a_branch_in_a_bucket_starts_again_in_an_empty_folder(parent, runs):
    branch = Bench("checkpoint.load=parent", "checkpoint.store=s3://bucket/branch")
    branch.restore("one")
    shutil.rmtree("parent")
    assert_same(branch.restore("two")[0], parent.state(2))
    branch.save("two", 1)
    assert not place_of("s3://bucket/branch").entries("branched")


def test_another_step_is_taken_when_it_is_named_or_the_branch_has_finished(parent, runs):
    Bench("checkpoint.load=parent").restore("branch")
    parent.save("parent", 4)
    assert_same(Bench("checkpoint.load=parent@4").restore("branch")[0], parent.state(4))
    parent.save("parent", 6)
    unsaved = Bench("checkpoint.load=parent", "checkpoint.every=0")
    assert_same(unsaved.restore("branch")[0], parent.state(4))
    (runs / "branch/summary.json").write_bytes(SUMMARY)
    assert_same(unsaved.restore("branch")[0], parent.state(6))
    parent.save("parent", 8)
    with pytest.raises(InputError, match="began at step 6; to begin at another, give --out a new folder"):
        unsaved.restore("branch")


def test_a_branch_of_the_release_knows_its_step_too(parent, runs):
    Bench("checkpoint.keep=2").save("parent", 4)
    (runs / "branch").mkdir()
    (runs / "branch/branch.json").write_text('{"version":1,"parent":"../parent","step":2}\n')
    assert_same(Bench("checkpoint.load=parent").restore("branch")[0], parent.state(2))


def test_an_older_step_is_no_stand_in_for_a_damaged_one(parent, runs):
    Bench("checkpoint.keep=2").save("parent", 4)
    flip_byte(largest_file(list_checkpoints("parent")[0]))
    with pytest.raises(InputError, match=r"is damaged.* checkpoint\.load=parent@2 would work"):
        Bench("checkpoint.load=parent").restore("branch")
    assert_same(Bench("checkpoint.load=parent@2").restore("branch")[0], parent.state(2))
