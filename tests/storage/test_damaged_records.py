"""Seeded damage to a manifest, `run.json` and a lease: each is read rightly or known as damaged, at a bounded cost."""

import contextlib
import json
import random
import time
import tracemalloc
import zlib
from pathlib import Path

import pytest

from jaxtrain.checkpoints import manifest, store
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.errors import InputError
from jaxtrain.files.place import MANIFEST, Holder
from jaxtrain.files.storage import lease
from jaxtrain.files.storage.folder import Folder
from tests.storage.test_lease import FILE, STORE

WHOLE = (Path(__file__).parents[1] / "released/stored/experts/checkpoints/step_00000003" / MANIFEST).read_bytes()
ODD_VALUES = [None, True, -1, 10**400, 1e999, float("nan"), "", "\0", "\ud800", "/dev/zero", "az://x", [], [1], {}]


def damaged(whole, count=150):
    draw = random.Random(0)
    yield from (b"", b"[" * 50_000, b"9" * 50_000)
    for _ in range(count):
        at, other = sorted(draw.randrange(len(whole)) for _ in range(2))
        yield whole[:at]
        yield whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
        yield whole[:at] + draw.randbytes(draw.randint(1, 9)) + whole[other:]


def with_odd_values(fields):
    for key in fields:
        yield {name: value for name, value in fields.items() if name != key}
        yield from (fields | {key: value} for value in ODD_VALUES)


@contextlib.contextmanager
def capped(megabytes, seconds=20):
    began = time.process_time()
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20 and time.process_time() - began < seconds
    finally:
        tracemalloc.stop()


def test_any_change_to_a_manifest_is_found(tmp_path):
    first_line = (WHOLE[:at] + bytes([WHOLE[at] ^ 1]) + WHOLE[at + 1 :] for at in range(WHOLE.index(b"\n") + 1))
    with capped(20):
        for content in (*first_line, *damaged(WHOLE)):
            (tmp_path / MANIFEST).write_bytes(content)
            with pytest.raises(manifest.DamagedCheckpoint, match=MANIFEST):
                manifest.read_manifest(Folder(tmp_path))


def test_a_wrong_manifest_with_a_right_checksum_is_named_too(tmp_path):
    fields = {key: value for key, value in json.loads(WHOLE).items() if key != "crc32"} | {"files": {}}
    lists = [{name: [0, 0]} for name in ("/dev/zero", "../" * 20 + "dev/zero", "\0", "")] + [{"a": 1}, {"a": [1]}]
    wrong = [*with_odd_values(fields), *(fields | {"files": files} for files in lists)]
    contents = [manifest.encode_manifest(each) for each in wrong]
    contents += [b'{"crc32": %d,' % zlib.crc32(rest) + rest for rest in damaged(b'"format": 2}', 20)]
    (folder := tmp_path / "checkpoints/step_00000003").mkdir(parents=True)
    with capped(20):
        for content in contents:
            (folder / MANIFEST).write_bytes(content)
            try:
                assert find_checkpoint(tmp_path, notify=print).step == 3
            except InputError as error:
                assert folder.name in str(error)


def test_a_damaged_record_counts_as_none(tmp_path):
    fields = {"format": 2, "last_checkpoint": 300, "store": "s3://bucket/run"}
    whole = json.dumps(fields).encode()
    with capped(20):
        for content in (*damaged(whole), *(json.dumps(each).encode() for each in with_odd_values(fields))):
            (tmp_path / store.RECORD).write_bytes(content)
            if record := store.read_record(Folder(tmp_path)):
                assert type(record.step) is int and 0 < record.step == json.loads(content)["last_checkpoint"]
    (tmp_path / store.RECORD).write_bytes(whole)
    assert store.read_record(Folder(tmp_path)) == (300, store.place_of(fields["store"]))


def test_a_damaged_lease_is_waited_out(tmp_path, local_buckets):
    fields = {"format": 1, "token": "abc", "host": "node3", "seconds": 0.001}
    contents = (*damaged(json.dumps(fields).encode()), *(json.dumps(it).encode() for it in with_odd_values(fields)))
    with capped(20):
        for number, content in enumerate(contents):
            terms = lease.parse(content)
            assert terms is None or 0 <= terms.seconds == json.loads(content)["seconds"] <= lease.LONGEST_S
            if number % 20 == 0 and (terms is None or terms.seconds < 0.01):
                FILE.put(content)
                with STORE.hold(Holder(tmp_path, 0.001, str.encode)) as confirm:
                    confirm()


def test_a_file_over_its_limit_is_not_read_to_the_end(tmp_path):
    for name in (MANIFEST, store.RECORD):
        with (tmp_path / name).open("wb") as file:
            file.truncate(1 << 40)
    with capped(100), pytest.raises(manifest.DamagedCheckpoint, match=f"larger than {manifest.MAX_BYTES:,} bytes"):
        assert store.read_record(Folder(tmp_path)) is None
        manifest.read_manifest(Folder(tmp_path))
