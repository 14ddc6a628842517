"""The real client, against a cache as it leaves one and a Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from jaxtrain.data import load_tokenizer
from jaxtrain.errors import InputError
from jaxtrain.huggingface.hub import model_files
from jaxtrain.huggingface.hub.model_files import INDEX_FILE
from jaxtrain.huggingface.hub.weight_files import weight_files
from tests.data.helpers import write_tokenizer

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
needs_listings = pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="an older client")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A sharded model, downloaded whole: nothing marks the files that it lacks."""
    repository = tmp_path / "models--someone--model"
    folder = write_tokenizer(repository / "snapshots" / OLD)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    for name in (*SHARDS, "config.json"):
        (folder / name).write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(OLD)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def record_listing(snapshot, *more):
    names = [path.name for path in snapshot.iterdir()] + list(more)
    (trees := snapshot.parents[1] / "trees").mkdir()
    files = {name: {"size": 2, "blob_id": "c" * 40} for name in names}
    (trees / f"{OLD}.json").write_text(json.dumps({"format_version": 1, "files": files}))


def test_a_sharded_model_and_its_tokenizer_work_offline(snapshot):
    assert weight_files(NAME) == [snapshot / name for name in SHARDS]
    assert model_files.find_file(NAME, "generation_config.json", optional=True) is None
    assert load_tokenizer(NAME).fingerprint == load_tokenizer(snapshot).fingerprint
    (snapshot / SHARDS[1]).unlink()
    with pytest.raises(InputError, match=rf"(?s){SHARDS[1]} could not be fetched.*hf download {NAME}"):
        weight_files(NAME)


@needs_listings
def test_a_listing_tells_a_file_that_is_absent_from_one_not_downloaded(snapshot):
    (snapshot / "tokenizer_config.json").unlink()
    record_listing(snapshot, "generation_config.json")
    assert load_tokenizer(NAME).fingerprint == load_tokenizer(snapshot).fingerprint
    with pytest.raises(InputError, match=r"generation_config\.json could not be fetched"):
        model_files.find_file(NAME, "generation_config.json", optional=True)


class MovedOn(BaseHTTPRequestHandler):
    """A Hub whose `main` is NEW. Each file holds the commit that it came from."""

    def do_HEAD(self):
        commit = OLD if OLD in self.path else NEW
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        self.send_header("Content-Length", str(len(commit)))
        self.end_headers()
        return commit

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())


@pytest.fixture
def online(snapshot, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MovedOn) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        yield
        server.shutdown()


def test_every_file_comes_from_the_commit_of_the_first(snapshot, online):
    (snapshot / SHARDS[1]).unlink()
    assert weight_files(NAME)[1].read_text() == OLD
    (snapshot.parents[1] / "refs/main").write_text(NEW)
    assert model_files.find_file(NAME, "generation_config.json").read_text() == OLD
    assert model_files.find_file("someone/other", "config.json").read_text() == NEW
