"""The race's decisions, on a pretended GPU whose trials take the time and the memory that a test gives them."""

import json
import types

import pytest

from jaxtrain.data import open_training_data
from jaxtrain.engine.running import programs
from jaxtrain.errors import InputError
from jaxtrain.files.storage.folder import Folder
from jaxtrain.job.team import ALONE, Team
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.methods import attention, expert_check, race, racing
from jaxtrain.methods.record import FILE_NAME, Record
from tests.layouts import small_config

GIB = 2**30
EXPERTS = "model.experts=4 model.hidden=64 model.mlp=128 train.attention=cudnn"


def name_of(exchange):
    return "ragged" if exchange.ragged else "blocks"


class Gpu:
    """A lineup's time and memory are the sums of its methods'."""

    platform, compute_capability, device_kind, process_index, mesh = "gpu", "9.0", "H100", 0, None

    def __init__(self, folder):
        self.folder, self.clock, self.trials, self.step_gib = folder, 0.0, [], 50
        self.seconds = {"blockwise": 9, "cudnn": 2, "pallas": 1, "loop": 2, "mosaic": 1, "ragged": 1, "blocks": 2}
        self.gib, self.wrong_when_small, self.wrong_when_large, self.crashes = {}, set(), set(), set()

    def start(self, settings="", mesh="dp=1", team=ALONE, has_alternatives=False):
        config, said = small_config(mesh, f"train.precision=bf16 data.train=synthetic {settings}"), []
        gpus = [self] * config.mesh.devices
        builder = programs.Programs(gpus, open_training_data(config), Folder(self.folder), team, said.append)
        program = builder.build(config, has_alternatives)
        builder.remember(program, self.folder)
        self.lineup, self.config, self.said = program.lineup, program.config, " ".join(said)
        return self.lineup.attention.name

    def memory_stats(self):
        return {"bytes_limit": 70 * GIB}

    def compiled(self, lineup, base_gib):
        names = {lineup.attention.name, lineup.grouped_matmul.name, name_of(lineup.exchange), f"tp {lineup.tp_overlap}"}
        names |= {"unrolled"} if lineup.unroll else set()
        if names & self.crashes:
            raise RuntimeError("no engine\nfor this graph")

        def run():
            self.clock += sum(self.seconds.get(name, 0) for name in names)
            return sorted(names)

        run.bytes = (base_gib + sum(self.gib.get(name, 0) for name in names)) * GIB
        return run

    # As a `Trial`.
    inputs = ()

    def lower(self, lineup):
        self.trials.append(lineup)
        return types.SimpleNamespace(compile=lambda options: self.compiled(lineup, 1))

    def disagreement(self, found, expected):
        return "its output is not finite" if self.wrong_when_large & set(found) else None

    def release(self):
        pass


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    gpu = Gpu(tmp_path)

    class Program:
        def __init__(self, config, devices, lineup, weighted):
            self.config, self.lineup = lineup.applied_to(config), lineup
            self.compile_step = lambda rows: gpu.compiled(lineup, gpu.step_gib)

    def small_check(kernel, *_):
        return "disagrees on small rows" if kernel.name in gpu.wrong_when_small else None

    monkeypatch.setitem(attention._LIMITS, "pallas", lambda *_: None)
    monkeypatch.setattr(attention.libraries, "lacks_tokamax", lambda: "is missing")
    monkeypatch.setattr(attention.libraries, "lacks_ragged_dot", lambda: "is missing")
    monkeypatch.setattr(attention, "build", lambda name, capability: BlockwiseAttention(name))
    monkeypatch.setattr(attention.attention_check, "disagreement", small_check)
    monkeypatch.setattr(expert_check, "grouped_disagreement", small_check)
    monkeypatch.setattr(expert_check, "exchange_disagreement", lambda *_: None)
    monkeypatch.setattr(racing, "Trial", lambda *_: gpu)
    monkeypatch.setattr(programs, "StepProgram", Program)
    monkeypatch.setattr(race, "time", types.SimpleNamespace(perf_counter=lambda: gpu.clock))
    for module in race, programs:
        monkeypatch.setattr(module, "device_bytes", lambda compiled: compiled.bytes)
    return gpu


def test_the_fastest_wins_and_is_only_checked_again_until_the_shapes_change(gpu):
    assert gpu.start() == "pallas"
    assert gpu.said == "Attention, timed in a few layers: cudnn 6,000.0 ms, pallas 5,000.0 ms, blockwise 13,000.0 ms."
    gpu.seconds["cudnn"], gpu.trials = 0.5, []
    assert (gpu.start(), gpu.said) == ("pallas", "")
    assert [lineup.attention.name for lineup in gpu.trials] == ["blockwise", "pallas"]
    assert gpu.start("train.micro_batch=2") == "cudnn" and "was pallas and is now cudnn" in gpu.said


def test_a_remembered_method_that_now_fails_gives_way_to_the_fastest_of_the_rest(gpu):
    gpu.start()
    gpu.wrong_when_large.add("pallas")
    assert gpu.start() == "cudnn" and "pallas disagrees with blockwise at this run's size" in gpu.said


@pytest.mark.parametrize("record", [b"", b'{"version": 3, "kernels": 1}', b'{"version": 2, "kernels": \xff'])
def test_a_damaged_record_only_costs_another_race(gpu, tmp_path, record):
    (tmp_path / FILE_NAME).write_bytes(record)
    assert gpu.start() == "pallas"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong_when_small", "disagrees on small rows"),
        ("wrong_when_large", "disagrees with blockwise at this run's size: its output is not finite"),
        ("crashes", r"does not run here (RuntimeError: no engine)"),
    ],
)
def test_a_method_that_fails_is_passed_over_unless_it_was_named(gpu, fault, cause):
    getattr(gpu, fault).add("pallas")
    assert gpu.start() == "cudnn" and f"For attention, pallas {cause}. Using cudnn." in gpu.said
    with pytest.raises(InputError) as refusal:
        gpu.start("train.attention=pallas")
    assert str(refusal.value) == f"train.attention=pallas {cause}. train.attention=auto would work."


def test_a_named_method_is_kept_though_it_is_slower(gpu):
    assert gpu.start("train.attention=cudnn") == "cudnn"
    assert gpu.start("train.attention=blockwise") == "blockwise"


def test_a_method_too_large_for_the_gpu_is_never_run(gpu):
    gpu.gib["pallas"], gpu.seconds["pallas"] = 128, None
    assert gpu.start() == "cudnn" and "pallas needs 129 GiB of 70 GiB" in gpu.said


def test_the_winner_must_fit_in_what_the_step_leaves(gpu):
    gpu.gib = {"pallas": 8, "cudnn": 2}
    gpu.step_gib = 64
    assert gpu.start() == "cudnn" and "With pallas for attention, the step needs 4.1 GiB too much" in gpu.said
    assert gpu.start() == "cudnn" and gpu.said == ""
    gpu.step_gib = 80
    with pytest.raises(MemoryError, match="the step needs 82 GiB a device, and each has 70 GiB"):
        gpu.start()


def test_a_step_that_eats_the_headroom_runs_only_if_there_is_no_other_layout(gpu):
    gpu.step_gib = 69
    gpu.start()
    assert "warning: the step needs 69 GiB of each device's 70 GiB" in gpu.said
    with pytest.raises(MemoryError, match="fragmented"):
        gpu.start(has_alternatives=True)


def beside_a_rank(change):
    return Team(0, 2, lambda value: [value, change(value)])


def test_the_slowest_rank_decides(gpu):
    assert gpu.start(team=beside_a_rank(lambda value: 7.0 if value == 5.0 else value)) == "cudnn"


def test_a_method_that_fails_on_another_rank_is_used_on_none(gpu):
    def fails_at_pallas(value):
        return "broke" if value is None and gpu.trials and gpu.trials[-1].attention.name == "pallas" else value

    config = small_config("dp=1", "train.precision=bf16")
    held = racing.race_of(config, [gpu], None, beside_a_rank(fails_at_pallas))
    held.run(timed=True, kept={})
    assert held.lineup.attention.name == "cudnn" and "For attention, pallas broke. Using cudnn." in held.notices


def test_a_deterministic_run_goes_by_the_rule_and_never_changes_method_unasked(gpu):
    gpu.seconds["cudnn"], gpu.crashes = 0.1, {"pallas"}
    assert gpu.start("train.deterministic=true") == "cudnn"
    gpu.crashes.clear()
    assert gpu.start("train.deterministic=true train.micro_batch=2") == "cudnn" and "timed" not in gpu.said
    gpu.gib["cudnn"] = 128
    with pytest.raises(InputError, match=r"trained with cudnn.*needs 129 GiB.*train\.attention=pallas would go on"):
        gpu.start("train.deterministic=true")
    assert gpu.start("train.deterministic=true train.attention=pallas") == "pallas"


@pytest.mark.parametrize(
    "record",
    [
        {"version": 1, "attention": "cudnn", "occasion": "0"},
        {"version": 2, "kernels": {"attention": {"name": "cudnn"}, "grouped matmul": {"name": "block loop"}}},
    ],
)
def test_an_earlier_releases_record_still_binds_a_deterministic_run(gpu, tmp_path, record):
    (tmp_path / FILE_NAME).write_text(json.dumps(record))
    assert gpu.start(f"{EXPERTS} train.attention=auto train.deterministic=true") == "cudnn"
    assert gpu.lineup.grouped_matmul.name == ("loop" if record["version"] == 2 else "mosaic")
    assert Record.parse((tmp_path / FILE_NAME).read_text()).latest["attention"] == "cudnn"


@pytest.mark.parametrize("rows", ["", "data.seq_len=16384 train.micro_batch=2"], ids=["few rows", "many rows"])
@pytest.mark.parametrize("slow", ["mosaic ragged", "loop blocks"])
def test_the_grouped_matmul_and_the_exchange_race_too(gpu, rows, slow):
    gpu.seconds |= dict.fromkeys(slow.split(), 5)
    gpu.start(f"{EXPERTS} {rows}", "ep=2")
    assert {gpu.lineup.grouped_matmul.name, name_of(gpu.lineup.exchange)}.isdisjoint(slow.split())
    assert "Grouped matmul, timed" in gpu.said and "Exchange, timed" in gpu.said


def test_an_exchange_that_is_wrong_only_at_the_runs_size_is_not_used_however_fast(gpu):
    gpu.start(EXPERTS, "ep=2")
    assert gpu.lineup.exchange.ragged
    (gpu.folder / FILE_NAME).unlink()
    gpu.wrong_when_large.add("ragged")
    gpu.start(EXPERTS, "ep=2")
    assert not gpu.lineup.exchange.ragged


@pytest.mark.parametrize(
    ("settings", "faster", "overlaps"),
    [
        ("", True, True),
        ("", False, False),
        ("parallel.tp_overlap=false", True, False),
        ("parallel.tp_overlap=true", False, True),
    ],
)
def test_the_overlap_of_tp_is_raced_unless_it_is_set(gpu, settings, faster, overlaps):
    gpu.seconds |= {f"tp {faster}": 1, f"tp {not faster}": 2, "tp unsplit": 2}
    gpu.start(settings, "tp=2")
    assert gpu.config.parallel.tp_overlap is overlaps


def test_a_gain_within_the_noise_does_not_displace_the_usual_method(gpu):
    gpu.seconds["pallas"] = 1.98
    assert gpu.start() == "cudnn"


LONG = "train.steps=10000000000"


@pytest.mark.parametrize(
    ("mesh", "settings", "gain", "unrolls"),
    [
        ("dp=1", LONG, 1, True),
        ("dp=1", LONG, -1, False),
        ("dp=1", "train.steps=1000", 1, False),
        ("dp=1", "train.unroll=true", -1, True),
        ("dp=1", f"{LONG} train.unroll=false", 1, False),
        ("dp=1", f"{LONG} train.deterministic=true", 1, False),
        ("dp=2", f"{LONG} model.layers=200", 1, False),
        ("pp=2", LONG, 1, False),
    ],
)
def test_a_long_run_unrolls_its_layers_if_that_is_faster_and_compiles_in_time(gpu, mesh, settings, gain, unrolls):
    gpu.seconds["unrolled"] = -gain
    gpu.start(f"data.seq_len=4096 {settings}", mesh)
    assert gpu.config.unrolls == unrolls


def test_unrolled_layers_that_do_not_fit_give_way_to_the_loop(gpu):
    gpu.seconds["unrolled"], gpu.gib["unrolled"] = -1, 2
    compiled = gpu.compiled
    gpu.compiled = lambda lineup, base: compiled(lineup, base + 30 * bool(lineup.unroll and base > 1))
    gpu.start(f"data.seq_len=4096 {LONG}")
    assert not gpu.config.unrolls and "With unrolled for the layers, the step needs" in gpu.said
