"""The one writer, and the marks by which each kind of file is known."""

import os
import stat

import pytest

from jaxtrain import viz
from jaxtrain.files.writing import profile_file, replacing, run_files
from jaxtrain.files.writing.replacing import NotOurs, starting
from tests.engine.saved_runs import RELEASED

OURS = starting(b"ours")


def test_only_a_marked_file_is_replaced_or_removed(tmp_path):
    file = tmp_path / ("n" * 255)
    for content in (b"ours 1", b"ours 2", b"theirs"):
        replacing.write_file(file, content, OURS)
    for change in (lambda: replacing.write_file(file, b"ours", OURS), lambda: replacing.remove_file(file, OURS)):
        with pytest.raises(NotOurs, match="Move it away"):
            change()
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"theirs"


def test_a_file_that_appears_during_the_write_stays_and_so_does_the_old_one_after_a_failure(tmp_path):
    with pytest.raises(NotOurs), replacing.replacing(file := tmp_path / "file", OURS):
        file.write_bytes(b"theirs")
    file.write_bytes(b"ours")
    with pytest.raises(KeyboardInterrupt), replacing.replacing(file, OURS) as opened:
        opened.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"ours"


def test_a_link_a_private_mode_and_a_pipe_all_stay_what_they_are(tmp_path):
    (file := tmp_path / "file").write_bytes(b"ours")
    file.chmod(0o600)
    (link := tmp_path / "link").symlink_to(file)
    replacing.write_file(link, b"ours 2", OURS)
    assert link.is_symlink() and file.read_bytes() == b"ours 2" and stat.S_IMODE(file.stat().st_mode) == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replacing.write_file(pipe, b"text", OURS)
        assert reader.read() == b"text" and pipe.is_fifo()


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "summary.json", "run.json"])
def test_a_released_runs_files_are_known(name):
    assert run_files.MARKS[name]((RELEASED / "dense" / name).read_bytes())


def test_a_profile_is_replaced_only_while_it_is_unedited(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text("version: 1\nname: lab\nsource: h100, fitted to 12 runs of jaxtrain in runs.csv.\n")
    for tflops in (400, 500):
        profile_file.write(file, f"tflops: {tflops}\n")
    for text in (file.read_text().replace("500", "550"), "base: h100\n"):
        file.write_text(text)
        with pytest.raises(NotOurs):
            profile_file.write(file, "tflops: 600\n")
        assert file.read_text() == text


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "html"])
def test_a_picture_replaces_only_a_picture_of_ours(suffix, tmp_path):
    file, picture = tmp_path / f"ring.{suffix}", viz.ring_masks(1, [2])
    file.touch()
    picture.save(file)
    picture.save(file)
    if suffix == "png":
        pytest.importorskip("PIL.Image").open(file).verify()
    file.write_bytes(theirs := file.read_bytes().replace(b"jaxtrain", b"inkscape"))
    with pytest.raises(NotOurs):
        picture.save(file)
    assert file.read_bytes() == theirs
