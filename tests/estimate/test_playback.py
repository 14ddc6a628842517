"""Overlap, loops and pipelines, in programs whose time is known by hand."""

import json

import numpy as np
import pytest

from jaxtrain.analysis.estimate.result import Estimate
from jaxtrain.analysis.estimate.routing import Routing
from jaxtrain.analysis.estimate.sources import source_line
from jaxtrain.analysis.estimate.stages import ACTIONS, Stages
from jaxtrain.analysis.estimate.tally import CannotPrice
from jaxtrain.analysis.gpu_schedule import GpuProgram
from jaxtrain.engine.gpu_target import whole_tracebacks
from jaxtrain.step.program import StepProgram
from jaxtrain.tracing.sources import PACKAGE
from tests.estimate.programs import SLOW_MEMORY, computation, matmul, parts, play
from tests.layouts import small_config

TP, DP, ALL = (f"replica_groups={groups}" for groups in ("{{0,1},{2,3}}", "{{0,2},{1,3}}", "[1,4]<=[4]"))


def gather(name, groups=TP, operand="%main.square"):
    """2 MiB arrive, in 2 s inside a node."""
    start = f"%{name} = (bf16[1024,1024], bf16[2048,1024]) all-gather-start({operand}), {groups}"
    return start, f"%{name}.done = bf16[2048,1024] all-gather-done(%{name})"


@pytest.mark.parametrize(
    ("collective", "axes", "seconds"),
    [
        (f"all-gather(%main.mib), {TP}", "tp", 1),
        (f"all-gather(%main.mib), {DP}", "dp", 2),
        (f"all-gather(%main.mib), {ALL}", "dp × tp", 3),  # Two ports a node keep up with NVLink.
        (f"reduce-scatter(%main.mib), {TP}", "tp", 0.5),
        (f"all-reduce(%main.mib), {TP}", "tp", 1),
        (f"all-to-all(%main.mib), {ALL}", "dp × tp", 1),  # The half that leaves the node.
        ("collective-permute(%main.mib), source_target_pairs={{0,1},{1,0}}", "tp", 1),
        ("collective-permute(%main.mib), source_target_pairs={{0,1},{1,2}}", "tp", 2),
    ],
)
def test_a_blocking_collective_is_exposed_on_its_axes(collective, axes, seconds):
    tally = play(computation("main", f"%y = bf16[8] {collective}"))
    assert parts(tally) == {f"exposed communication over {axes}": seconds}


@pytest.mark.parametrize(("matmuls", "exposed", "slowed"), [(0, 2, 0), (1, 1, 0.1), (3, 0, 0.2)])
def test_a_collective_is_hidden_only_while_the_work_lasts(matmuls, exposed, slowed):
    start, done = gather("g")
    tally = play(computation("main", start, *(matmul(f"m{n}") for n in range(matmuls)), done), overlap_slowdown=0.1)
    expected = {"matmuls": matmuls, "exposed communication over tp": exposed, "compute slowed by collectives": slowed}
    assert parts(tally) == {name: seconds for name, seconds in expected.items() if seconds}


def test_collectives_queue_and_a_synchronous_start_hides_nothing():
    (first, first_done), (second, second_done) = gather("a"), gather("b", DP)
    tally = play(computation("main", first, second, matmul("m"), first_done, second_done))
    assert parts(tally) == {"matmuls": 1, "exposed communication over tp": 1, "exposed communication over dp": 4}
    assert play(computation("main", first + ', {"is_sync":true}', matmul("m"), first_done)).seconds == pytest.approx(3)


def test_half_of_a_copy_hides_but_only_under_as_much_matmul():
    def other_kernels(shape, *between):
        start, done = f"%c = ({shape}, {shape}) copy-start(%main.x)", f"%c.done = {shape} copy-done(%c)"
        main = computation("main", start, *between, done, x=shape)
        return play(main, hidden_copy_share=0.5, **SLOW_MEMORY).parts["other kernels"]

    assert other_kernels("bf16[1024,512]") == pytest.approx(2)
    assert other_kernels("bf16[1024,512]", matmul("m")) == pytest.approx(1)
    assert other_kernels("bf16[16384,512]", matmul("m")) == pytest.approx(32 - 6)


def test_copies_to_and_from_the_host_have_a_link_each():
    host = "bf16[8,1024,512]{2,1,0:S(5)}"
    store = computation("f", f"%put = {host} dynamic-update-slice(%f.stack, %f.mib, %f.index)", stack=host)
    lines = [
        f"%out = (({host}), {host}) async-start(%main.stack, %main.mib), calls=%f",
        "%in = (bf16[1024,512], bf16[1024,512]{1,0:S(5)}) copy-start(%main.far)",
        matmul("m"),
        f"%out.done = {host} async-done(%out)",
        "%in.done = bf16[1024,512] copy-done(%in)",
    ]
    tally = play(store, computation("main", *lines, stack=host, far="bf16[1024,512]{1,0:S(5)}"))
    assert parts(tally) == {"matmuls": 1, "exposed host copies": 1}
    assert list(tally.transfer_seconds.values()) == pytest.approx([2, 2])


def test_loops_multiply_and_those_of_unknown_length_make_the_host_wait():
    layer = computation("layer", matmul("m", "%layer.square", "%layer.square"))
    stack = computation("stack", '%all = () while(), body=%layer, backend_config={"known_trip_count":{"n":"10"}}')
    main = computation("main", '%maybe = () while(), body=%stack, metadata={op_name="trips_9/jvp(trips_0.5)/while"}')
    tally = play(layer, stack, main, host_sync_us=1e6)
    assert parts(tally) == {"matmuls": 5, "host syncs": 1.5} and tally.counts["kernels"] == 5


def ragged(opcode, updates):
    operands = f"%main.x, %main.x, %main.offsets), {TP}"
    line = f'%y = bf16[8192,512] {opcode}({operands}, metadata={{op_name="rows_2048/a"}}'
    return line, {"x": "bf16[8192,512]", "offsets": f"s32[{updates}]"}


@pytest.mark.parametrize(("updates", "seconds"), [(2, 32), (8, 8), (64, 4)])
def test_a_ragged_exchange_sends_its_real_rows_to_the_busiest_rank_as_fast_as_its_updates_allow(updates, seconds):
    line, parameters = ragged("ragged-all-to-all", updates)
    rates = {"ragged_share": 0.5, "ragged_update_gbps": 2**20 / 32e9}
    tally = play(computation("main", line, **parameters), routing=Routing((1.25,)), **rates)
    assert parts(tally) == {"exposed communication over tp": seconds, "skewed routing": seconds / 4}


def test_an_exchange_hides_only_in_part_however_long_the_work_beside_it():
    start = f"%a = (bf16[1024,512], bf16[1024,512]) all-to-all-start(%main.mib), {TP}"
    lines = start, matmul("m"), matmul("n"), "%a.done = bf16[1024,512] all-to-all-done(%a)"
    tally = play(computation("main", *lines), hidden_all_to_all_share=0.6)
    assert parts(tally) == {"matmuls": 2, "exposed communication over tp": 0.2}


def test_a_loops_collectives_wait_for_a_send_that_is_still_in_flight():
    def seconds(*body):
        send = "%s = (bf16[1024,512], bf16[1024,512]) collective-permute-start(%main.mib), source_target_pairs={{0,2}}"
        loop = '%loop = () while(), body=%f, backend_config={"known_trip_count":{"n":"3"}}'
        layer = computation("f", matmul("m", "%f.square", "%f.square"), *body)
        return play(layer, computation("main", send, loop, "%end = bf16[8] collective-permute-done(%s)")).seconds

    assert seconds() == pytest.approx(3)
    assert seconds(f"%g = bf16[8] all-gather(%f.mib), {TP}") == pytest.approx(2 + 3 * 2)


def test_skew_falls_from_one_and_a_half_and_evens_out_over_a_ranks_experts():
    assert Routing.skewed(8, 8, 4).busiest == 1.5 and Routing.skewed(8, 1, 4).busiest == 1
    many = Routing.skewed(128, 8, 48)
    assert 1.05 < many.busiest < 1.15 and len(set(many.busiest_by_layer)) > 1 and many == Routing.skewed(128, 8, 48)


def sources(*calls):
    """The tables of a program, in which frame n is the nth (file, function, the frame that called it), at line n."""
    rows = list(enumerate(calls, 1))
    tables = {
        "FileNames": [f'{n} "{file}"' for n, (file, _, _) in rows],
        "FunctionNames": [f'{n} "{function}"' for n, (_, function, _) in rows],
        "FileLocations": [f"{n} {{file_name_id={n} function_name_id={n} line={n}}}" for n, _ in rows],
        "StackFrames": [f"{n} {{file_location_id={n} parent_frame_id={caller + 1}}}" for n, (_, _, caller) in rows],
    }
    return "\n".join(line for name, entries in tables.items() for line in (name, *entries, ""))


@pytest.mark.parametrize(
    ("trips", "more", "expected"),
    [
        (4, [], {"matmuls": 4, "skewed routing": 2}),
        # One of the two layers overflows its buffers, and runs one more round.
        (0, [f"%x = bf16[8] all-to-all(%f.mib), {TP}"], {"matmuls": 0.5, "exposed communication over tp": 0.25}),
        (0, [], {}),
    ],
)
def test_skew_lengthens_the_loops_over_the_experts_blocks_and_rounds(trips, more, expected):
    body = computation("f", matmul("m", "%f.square", "%f.square"), *more)
    main = computation("main", f'%y = () while(), body=%f, metadata={{op_name="trips_{trips}/while" stack_frame_id=1}}')
    calls = sources(("jaxtrain/parallel/expert/dispatch.py", "apply_experts", 0))
    assert parts(play(calls, body, main, routing=Routing((1.2, 1.8), room=1.5))) == expected


def pipeline(micro_batches, layers, seconds):
    """Two stages under 1F1B. A pass of the mean number of layers takes 1 s forward and 2 s backward."""
    config = small_config("pp=2", f"parallel.schedule=1f1b train.micro_batch=1 train.global_batch={micro_batches}")
    table = config.table_for(micro_batches)
    stages = Stages(table, np.array(layers)[:, None], config.ends)
    chance, bodies, loops = micro_batches / len(table.ticks), [], {}
    for frame, action in enumerate(seconds, 2):
        where = f"metadata={{stack_frame_id={frame}}}, "
        work = [matmul(f"{action}{n}", *[f"%{action}.square"] * 2, more=where) for n in range(seconds[action])]
        bodies.append(computation(action, *work, f"%{action}.end = () tuple(), {where}"))
        loops[action] = f'%{action}.loop = () while(), body=%{action}, metadata={{op_name="trips_{chance:.6f}/while"}}'
    send = "%{} = s8[0] collective-permute(), source_target_pairs={{{{0,1}},{{1,0}}}}".format
    tick = computation("tick", *loops.values(), send("send"))
    main = computation("main", "%ticks = () while(), body=%tick, metadata={stack_frame_id=1}")
    calls = [("pipeline.py", "_Ticks.run", 0), *(("pipeline.py", f"_Ticks._{action}", 1) for action in seconds)]
    return stages, "\n".join([sources(*calls), *bodies, tick, main])


PASSES = {"embed": 0, "head": 0, "backward": 2, "forward": 1, "embed_gradient": 0}


@pytest.mark.parametrize(
    ("layers", "ticks"),
    [
        # The ticks of docs/architecture.md, each as long as its slower stage.
        ((2, 2), [1, 1, 3, 3, 2, 2]),
        ((3, 1), [1.5, 1.5, 1.5, 3, 3, 3]),
    ],
)
def test_stages_wait_for_each_other(layers, ticks):
    stages, program = pipeline(3, layers, PASSES)
    stages.check(GpuProgram(program, {"pp": 2}))
    assert parts(play(program, mesh={"pp": 2}, stages=stages)) == {"matmuls": 9, "pipeline idling": sum(ticks) - 9}


def test_a_pipeline_with_an_action_that_cannot_be_found_is_refused():
    stages, program = pipeline(3, (2, 2), PASSES)
    with pytest.raises(CannotPrice, match="`head`"):
        stages.check(GpuProgram(program.replace("_Ticks._head", "renamed"), {"pp": 2}))


def test_the_report_sums_to_the_step_and_names_the_line_in_the_users_model():
    calls = [
        ("/home/me/run.py", "<module>", 0),
        (f"{PACKAGE}/parallel/executor/passes.py", "whole", 1),
        ("/home/me/my_family.py", "Layer.__call__", 2),
        ("/lib/site-packages/flax/nnx/module.py", "call", 3),
        (f"{PACKAGE}/kernels/matmul.py", "matmul", 4),
    ]
    start, done = gather("g", f"{TP}, metadata={{stack_frame_id=2}}")
    own = [matmul(name, more="metadata={stack_frame_id=5}, ") for name in "abc"]
    estimate = Estimate(play(sources(*calls), computation("main", start, done, *own)), "lab", 100, 2**32, 2**31)
    found = json.loads(json.dumps(estimate.to_json()))
    assert found["step_time_s"] == pytest.approx(sum(found["parts"].values())) == pytest.approx(5)
    assert (found["tokens_per_s_per_gpu"], found["mfu"], found["kernels"]) == pytest.approx((20, 0.4, 3))
    assert [(row["source"], row["calls"]) for row in found["costliest"]] == [
        ("my_family.py:3", 3),
        ("parallel/executor/passes.py:2", 1),
    ]
    assert estimate.text().startswith("An estimate, not a measurement") and "1.50 times the model's" in estimate.text()


@pytest.mark.slow
def test_a_compiled_pipeline_names_its_actions_and_the_models_lines(monkeypatch):
    monkeypatch.setattr("jaxtrain.step.program.in_order", lambda step: step)  # As on a GPU.
    config = small_config("pp=2", "parallel.schedule=zero_bubble")
    with whole_tracebacks():
        program = StepProgram(config)
        # A cached program would keep the lines of whichever compiled it first.
        options = program.compiler_options | {"xla_backend_optimization_level": 0, "xla_cpu_prefer_vector_width": 128}
        schedule = GpuProgram(program.trace_step().lower().compile(options).as_text(), program.mesh.shape)
    table = config.table_for(config.train.global_batch)
    stages = Stages(table, np.ones((table.stages, table.chunks)), config.ends)
    (ticks,) = (op for op in schedule.instructions.values() if stages.is_tick_loop(schedule, op))
    assert sorted(stages.action_of(schedule, op) for op in schedule.body(ticks) if op.opcode == "while") == sorted(
        ACTIONS
    )
    dots = [op for op in schedule.instructions.values() if op.opcode == "dot"]
    in_layers = {source_line(schedule, op).partition(":")[0] for op in dots if "jvp" in op.scope}
    assert "model/parts.py" in in_layers and not any(file.startswith("parallel") for file in in_layers)
