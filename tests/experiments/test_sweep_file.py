import pytest

from jaxtrain.config import load_config
from jaxtrain.errors import InputError
from jaxtrain.experiments.folder import SweepFolder
from jaxtrain.experiments.sweep_file import read_sweep


@pytest.fixture
def trials(tmp_path):
    def read(text, **options):
        (tmp_path / "sweep.yaml").write_text(text)
        return read_sweep(tmp_path / "sweep.yaml", **options)[1]

    return read


def test_each_listed_run_is_crossed_with_the_grid(trials):
    found = trials("""
        gpus: 4
        runs: [{name: slow, optimizer: {lr: 1e-4}}, {optimizer.lr: 1e-2}]
        grid: {mesh.tp: [1, 2], parallel: {zero: 3}}
    """)
    assert [(trial.name, str(trial.config.mesh), trial.config.optimizer.lr) for trial in found] == [
        ("slow tp=1 zero=3", "dp=4", 1e-4),
        ("slow tp=2 zero=3", "dp=2,tp=2", 1e-4),
        ("lr=0.01 tp=1 zero=3", "dp=4", 1e-2),
        ("lr=0.01 tp=2 zero=3", "dp=2,tp=2", 1e-2),
    ]
    assert {trial.config.parallel.zero for trial in found} == {3}


def test_base_files_are_found_beside_the_sweep_and_later_parts_win(trials, tmp_path):
    (tmp_path / "base.yaml").write_text("mesh: dp=2,tp=2\ntrain:\n  steps: 5\n  seed: 7\ndata:\n")
    (trial,) = trials("base: [base.yaml, {train.tokens: 9999}]\ngrid: {mesh.dp: 4}")
    train = trial.config.train
    assert (str(trial.config.mesh), trial.gpus, train.seed, train.steps, train.tokens) == (
        "dp=4,tp=2",
        8,
        7,
        None,
        9999,
    )


def test_the_model_keys_of_base_apply_to_every_swept_preset(trials):
    found = trials("base: {model.layers: 2}\ngrid: {model.preset: [tiny, small]}")
    assert [(trial.config.model.hidden, trial.config.model.layers) for trial in found] == [(128, 2), (384, 2)]


def test_invalid_layouts_carry_their_reason(trials):
    found = trials("grid: {gpus: [6], mesh.tp: [2, 3, 4], train.global_batch: 6}")
    assert found[0].problem is None
    assert "tp=3 does not divide model.heads=8" in found[1].problem
    assert "needs a multiple of 4 devices" in found[2].problem


def test_a_trial_is_known_by_its_settings_and_not_its_name(trials):
    first = trials("gpus: 2\ngrid: {parallel.zero: [1, 2]}")
    (renamed,) = trials("runs: [{name: other, mesh: dp=2}]")
    (on_cpu,) = trials("runs: [{mesh: dp=2}]", platform="cpu")
    assert first[0].key == renamed.key
    assert len({first[0].key, first[1].key, on_cpu.key}) == 3


def test_an_automatic_mesh_leaves_the_planner_free_in_what_was_not_given(trials):
    free, held = trials("gpus: 8\nbase: {mesh: auto}\nruns: [{}, {parallel.zero: 1}]")
    assert "zero" not in load_config(free.document).parallel.model_fields_set
    assert "zero" in load_config(held.document).parallel.model_fields_set
    assert free.key != held.key


def test_quoted_and_listed_meshes_stay_whole(trials):
    for text in ('grid: {mesh: [dp=4, "dp=2,tp=2"]}', "grid:\n  mesh:\n  - dp=4\n  - dp=2,tp=2"):
        assert [str(trial.config.mesh) for trial in trials(text)] == ["dp=4", "dp=2,tp=2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a grid nor a list"),
        ("gird: {}", "Did you mean grid"),
        ("grid: {parallel.zeor: [1]}", "Did you mean parallel.zero"),
        ("grid: {lr: [1]}", "Did you mean optimizer.lr"),
        ("grid: {train.seed: []}", "no value for train.seed"),
        ("grid:\n  mesh: [dp=4, dp=2,tp=2]", 'line 2: .* "dp=2,tp=2"'),
        ("grid: {train.seed: [1]}\nruns: [{train.seed: 2}]", "train.seed cannot be in grid"),
        ("grid: {gpus: [two]}", "gpus=two"),
        ("grid: {mesh.tp: [3, 5]}", "no trial is valid.*tp=2 would work"),
        ("base: absent.yaml\ngrid: {gpus: 1}", "absent.yaml: No such file"),
        ("base: 3\ngrid: {gpus: 1}", "base holds 3"),
        ("base: {train: 3, train.seed: 1}\ngrid: {gpus: 1}", "train is a section"),
        ("timeout_s: -1\ngrid: {gpus: 1}", "timeout_s=-1"),
        ("version: 3\ngrid: {gpus: 1}", "Upgrade"),
        (f"grid: {{train.seed: {list(range(200))}, train.steps: {list(range(200))}}}", "40,000 trials"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_with_its_cause(trials, text, message):
    with pytest.raises(InputError, match=f"sweep.yaml.*{message}"):
        trials(text)


def test_a_trial_leaves_the_length_unset_if_the_sweep_did(trials, tmp_path):
    folder = SweepFolder(tmp_path / "out")
    for trial in trials("runs: [{optimizer.lr: 0.1}, {data.seq_len: 128}]"):
        folder.prepare(trial)
        config = load_config(folder.trial(trial.key) / "settings.yaml")
        assert (config, "data.seq_len" in config.unset) == (trial.config, "data.seq_len" not in trial.settings)
