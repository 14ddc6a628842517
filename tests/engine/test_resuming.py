"""What may change when a run resumes or branches."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.config import read_saved_config
from jaxtrain.errors import InputError
from jaxtrain.parallel.tensor import delayed_fp8
from jaxtrain.step.loss_scale import INITIAL_SCALE
from tests.engine.saved_runs import (
    SMALL,
    Bench,
    assert_same,
    contents,
    logged,
    run_train,
    saved_steps,
    write_documents,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    write_documents(folder / "a.jsonl")
    write_documents(folder / "b.jsonl", seed=1)
    Bench(f"data.train={folder}/a.jsonl").save(folder / "me@home", 2, 4)
    return folder


@pytest.fixture
def out(files, tmp_path):
    return shutil.copytree(files / "me@home", tmp_path / "run")


def bench_on(files, *settings):
    return Bench(f"data.train={files}/a.jsonl", *(setting.replace("DIR", str(files)) for setting in settings))


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.layers=2", "model.layers was 3 and is now 2"),
        ("model.rope_base=500", "model.rope_base was 10000.0 and is now 500.0"),
        ("data.seq_len=32", "data.seq_len was 16 and is now 32"),
        ("data.packing=false", "data.packing was true and is now false"),
        ("train.seed=1", "train.seed was 0 and is now 1"),
        ("optimizer.name=muon", "optimizer.name was adamw and is now muon"),
        ("train.steps=3", "train.steps=4 or more would work"),
        ("data.train=DIR/b.jsonl", "data.train has other content"),
        ("data.train=[DIR/a.jsonl, DIR/b.jsonl]", "b.jsonl"),
        ("checkpoint.load=DIR/me@home@2", "a branch starts only in a new folder"),
    ],
)
def test_another_run_is_refused_by_name_and_changes_nothing(files, out, setting, named):
    before = contents(out)
    with pytest.raises(InputError) as error:
        bench_on(files, setting).restore(out)
    assert named in str(error.value)
    assert contents(out) == before


def test_other_settings_are_applied_and_announced(files, out):
    bench = bench_on(files, "train.steps=9", "optimizer.lr=0.5", "train.precision=fp16")
    state, progress = bench.restore(out)
    for change in ("train.steps was null and is now 9", "optimizer.lr was 0.01 and is now 0.5", "from step 5"):
        assert change in bench.said[-1]
    assert read_saved_config(out / "config.yaml") == bench.config
    assert_same(state[:2], bench.state(4)[:2])
    assert (progress.step, state.loss_scale.scale) == (4, INITIAL_SCALE)


def test_data_that_has_only_moved_is_the_same_data(files, out, tmp_path):
    moved = shutil.copy(files / "a.jsonl", tmp_path / "moved.jsonl")
    assert Bench(f"data.train={moved}").restore(out)[1].step == 4


@pytest.mark.parametrize(("load", "step"), [("me@home", 4), ("me@home@2", 2), ("me@home/checkpoints/step_00000002", 2)])
def test_a_branch_takes_any_checkpoint_and_counts_from_1(files, tmp_path, load, step):
    before = contents(files / "me@home")
    bench = bench_on(files, f"checkpoint.load=DIR/{load}", "data.seq_len=32", "model.rope_base=500")
    state, progress = bench.restore(tmp_path / "branch")
    assert_same(state, bench.state(step))
    assert (progress.step, progress.tokens) == (0, 0)
    assert "a.jsonl goes on" in bench.said[0]
    assert contents(files / "me@home") == before


def test_a_branch_can_leave_the_optimizer_behind_and_then_outlive_its_parent(files, out, tmp_path):
    bench = bench_on(files, f"checkpoint.load={out}", "checkpoint.load_optimizer=false")
    state, _ = bench.restore(tmp_path / "branch")
    assert_same(state.weights, bench.state(4).weights)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(state.optimizer))
    bench.save(tmp_path / "branch", 1)
    shutil.rmtree(out)
    assert_same(bench.restore(tmp_path / "branch")[0], bench.state(1))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["checkpoint.load=DIR/nowhere"], "nowhere is not a folder"),
        (["checkpoint.load=DIR"], "has no checkpoint"),
        (["checkpoint.load=DIR/me@home@3"], "It has those of steps 2, 4"),
        (["checkpoint.load=DIR/me@home@last"], "'last' is not a step"),
        (["checkpoint.load=DIR/me@home", "model.mlp=32"], "model.mlp was 24 and is now 32"),
        (["checkpoint.load=DIR/me@home", "optimizer.name=muon"], "checkpoint.load_optimizer=false would work"),
    ],
)
def test_a_bad_branch_is_refused_and_leaves_no_folder(files, tmp_path, settings, named):
    with pytest.raises(InputError, match=r"checkpoint\.load") as error:
        bench_on(files, *settings).restore(tmp_path / "new" / "branch")
    assert named in str(error.value)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_branch_with_nothing_changed_trains_as_its_parent_did(files, tmp_path):
    steady = (*SMALL, f"data.train={files}/a.jsonl", "optimizer.schedule=constant", "optimizer.warmup_steps=0")
    steady += ("data.phases=[{step: 2, global_batch: 8}, {step: 6, global_batch: 4}]",)
    parent, branch = tmp_path / "parent", tmp_path / "branch"
    assert run_train(parent, *steady, "train.steps=6", "checkpoint.every=3") == 0
    assert run_train(branch, *steady, f"train.tokens={8 * 16}", f"checkpoint.load={parent}@3") == 0
    expected = logged(parent, "loss")[3:]
    shutil.rmtree(parent)
    assert run_train(branch, branch / "config.yaml", "train.steps=3") == 0
    assert logged(branch, "loss") == expected
    assert saved_steps(branch) == [1, 3]
    assert json.loads((branch / "branch.json").read_text()).items() >= {"parent": "../parent", "step": 3}.items()


@pytest.mark.slow
def test_a_resume_just_after_an_fp16_overflow_is_exact(files, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtrain.step.loss_scale.INITIAL_SCALE", 2.0**20)
    settings = (*SMALL, f"data.train={files}/a.jsonl", "train.precision=fp16", "train.steps=8", "checkpoint.keep=8")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run_train(whole, *settings, "checkpoint.every=1") == 0
    scales = logged(whole, "loss_scale")
    assert scales[0] == 2 * scales[1] and scales[-1] == scales[-2]
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("step_0000000[2-8]", "run.json"))
    assert run_train(broken, *settings) == 0
    keys = ("step", "loss", "grad_norm", "lr", "loss_scale", "tokens")
    assert logged(broken, *keys) == logged(whole, *keys)


@pytest.mark.slow
def test_a_resume_in_fp8_is_exact(files, tmp_path):
    settings = (*SMALL, f"data.train={files}/a.jsonl", "model.layers=1", "train.precision=fp8", "train.steps=4")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run_train(whole, *settings, "checkpoint.every=2") == 0
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("step_00000004", "run.json"))
    assert run_train(broken, *settings) == 0
    assert json.loads((broken / "summary.json").read_text())["steps_run"] == 2
    assert logged(broken, "loss", "grad_norm") == logged(whole, "loss", "grad_norm")


def test_a_checkpoint_resumes_with_narrow_moments_delayed_scales_and_tables_at_the_ends_and_back(files, out):
    new = "optimizer.moments=bf16 train.precision=fp8 train.fp8_scaling=delayed parallel.tables=ends"
    plain, other = bench_on(files), Bench(f"data.train={files}/a.jsonl", *new.split(), mesh="pp=2,tp=2")
    saved, state = plain.state(4), other.restore(out)[0]
    assert state.optimizer[0].nu["embed"].dtype == jnp.bfloat16 and (state.fp8_ranges == delayed_fp8.NONE).all()
    state = state._replace(fp8_ranges=state.fp8_ranges + 1000 * np.eye(*state.fp8_ranges.shape, dtype=np.float32))
    with other.open(out) as run:
        run.save(state, other.progress(6))
    assert_same(other.restore(out)[0], state)
    back = plain.restore(out)[0]
    assert_same(back.weights, saved.weights)
    assert_same(
        back.optimizer[0].nu, jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(x.dtype), saved.optimizer[0].nu)
    )
