"""Small runs for the tests of checkpoints, and ways to look at and damage them."""

import hashlib
import json
import random
from pathlib import Path

import jax
import numpy as np

from jaxtrain import train
from jaxtrain.checkpoints.folders import list_checkpoints, step_of
from jaxtrain.checkpoints.run import Bookmark, open_run
from jaxtrain.config import load_config, resolve
from jaxtrain.data import open_training_data
from jaxtrain.files.storage.folder import Folder
from jaxtrain.step.program import StepProgram

SMALL = (
    *("model.layers=3", "model.hidden=16", "model.heads=4", "model.kv_heads=2", "model.mlp=24"),
    *("data.seq_len=16", "train.global_batch=4", "optimizer.lr=0.01"),
)
RELEASED = Path(__file__).parents[1] / "released/stored"
SUMMARY = (RELEASED / "dense/summary.json").read_bytes()


def rows(*steps):
    """Lines of `metrics.jsonl`, with 64 tokens a step."""
    figures = {"loss": 2.5, "data_wait_s": 0.0, "peak_memory_gib": None}
    return "".join(json.dumps({"step": step, "tokens": 64 * step} | figures) + "\n" for step in steps)


def write_documents(path, count=24, seed=0, vocab=256):
    draw = random.Random(seed)
    documents = [[draw.randrange(vocab) for _ in range(draw.randint(3, 14))] for _ in range(count)]
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    return documents


def run_train(out, *settings):
    return train.main([*map(str, settings), "--out", str(out)])


def logged(out, *keys):
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [row[keys[0]] if len(keys) == 1 else tuple(row[key] for key in keys) for row in rows]


def saved_steps(out):
    return sorted(map(step_of, list_checkpoints(out)))


def files_under(folder):
    return Folder(folder).files()


def contents(folder):
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in files_under(folder)}


def largest_file(folder):
    return max((folder / name for name in files_under(folder)), key=lambda path: path.stat().st_size)


def flip_byte(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


class Bench:
    """A program and its data, with states of random numbers: saving and loading need no compiled step."""

    def __init__(self, *settings, mesh="dp=1", shape=SMALL, **own_code):
        self.config = resolve(load_config(*shape, "data.train=synthetic", *settings, mesh=mesh))
        self.program, self.data, self.said = StepProgram(self.config, **own_code), open_training_data(self.config), []

    def open(self, out):
        return open_run(out, self.program, self.data, self.said.append)

    def state(self, seed):
        draw, placement = np.random.default_rng(seed), self.program.placement

        def fill(path, struct):
            if name := self.program.weight_name(path):
                return placement.from_portable(name, draw.normal(size=placement.portable_struct(name).shape))
            return jax.device_put(draw.uniform(1, 100, struct.shape).astype(struct.dtype), struct.sharding)

        return jax.tree.map_with_path(fill, self.program.abstract_state())

    def progress(self, step):
        return Bookmark(step, 2**53 + step, self.data.start().to_json(), 1)

    def save(self, out, *steps):
        with self.open(out) as run:
            for step in steps:
                run.save(self.state(step), self.progress(step))

    def restore(self, out):
        with self.open(out) as run:
            return run.restore()


def assert_same(found, expected):
    """Bit for bit, padding and sharding included."""
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
        assert one.sharding.is_equivalent_to(other.sharding, one.ndim)
