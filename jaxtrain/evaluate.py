"""Measure the held-out loss or the task scores of a checkpoint or a Hugging Face model. No mesh changes them."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints.folders import Checkpoint, find_checkpoint
from jaxtrain.checkpoints.resuming import changes_between
from jaxtrain.cli import command, command_parser
from jaxtrain.config import Config, load_config
from jaxtrain.config.load import stated_keys, with_usual_objective
from jaxtrain.engine import devices
from jaxtrain.engine.published_model import is_published, published_config
from jaxtrain.errors import InputError
from jaxtrain.job import backend, exits, user_code
from jaxtrain.job.launchers import Process, find_process
from jaxtrain.objectives.registry import objective_of, rows_for
from jaxtrain.text import Notify, to_json, to_stderr

# What has a bearing on an evaluation: keys, and whole sections.
SETTINGS = (
    *("data.eval", "data.seq_len", "data.packing", "data.long_documents", "data.text_field", "data.text_documents"),
    *("data.tokenizer", "data.chat_template", "data.bad_rows", "data.encoding", "data.accept_dropped"),
    *("model.rope_base", "model.rope_scaling", "train.precision", "train.fp8_scaling", "train.attention"),
    *("train.global_batch", "train.micro_batch", "train.pad_batch", "train.objective", "train.tasks"),
    *("parallel", "cluster", "mesh"),
)


def evaluate(
    run: str | Path,
    *settings: str | Path | dict[str, Any],
    step: int | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    process: Process | None = None,
    notify: Notify = to_stderr,
) -> dict[str, Any]:
    """The `step`, and `loss`, `perplexity` and `tokens` over all held-out data and for each of its `sources`;
    and the scores of the `tasks`.

    `run` is a run's folder, or a Hugging Face folder or name. `settings` are as for `load_config`, and
    override the run's own.
    """
    process = process or find_process()
    notify = notify if process.rank == 0 else lambda message: None
    if is_published(run):
        config = devices.start(_published_config_for(run, step, settings, mesh), platform, notify, process)

        from jaxtrain.checkpoints.importing import import_weights

        may_grow = "data.seq_len" in config.unset
        return _measure(config, may_grow, 0, lambda program: import_weights(program, notify), None, notify)
    # The processes check the files together, so they must start first, with the settings of a readable manifest.
    likely = find_checkpoint(run, step, notify=lambda message: None, verify=False)
    config = devices.start(_config_for(likely, settings, mesh), platform, notify, process)

    from jaxtrain.checkpoints.arrays import load_weights
    from jaxtrain.job.coordination import all_processes

    checkpoint = find_checkpoint(run, step, notify=notify, team=all_processes())
    if config.data.tokenizer == likely.tokenizer_spec:
        config = config.replace(data={"tokenizer": checkpoint.tokenizer_spec})
    # A length that the user has not given may grow, unless the run says what becomes of long documents.
    may_grow = not (likely.config.data.long_documents or "data.seq_len" in stated_keys(*settings))
    return _measure(config, may_grow, checkpoint.step, lambda it: load_weights(checkpoint, it), checkpoint, notify)


def _measure(
    config: Config, may_grow: bool, step: int, load: Callable[[Any], Any], checkpoint: Checkpoint | None, notify: Notify
) -> dict[str, Any]:
    """`load` gives the weights for a `StepProgram`."""
    from jaxtrain.data import Sources
    from jaxtrain.engine.running.examining import Examiner, checked_tasks
    from jaxtrain.engine.running.rating import rate_sources
    from jaxtrain.engine.running.settling import settle_evaluation
    from jaxtrain.huggingface.weights.origin import describe_origin
    from jaxtrain.step.evaluation import evaluate_sources, scores_of
    from jaxtrain.step.program import StepProgram

    config, held_out = settle_evaluation(config, may_grow, notify)
    for name, source in held_out.items():
        for note in source.notes:
            notify(f"{name}: {note}")
    tokenizer = Sources(config).tokenizer
    tasks = checked_tasks(config, tokenizer, held_out)
    program = StepProgram(config, backend.ordered(config))
    for notice in program.notices:
        notify(notice)
    weights, result = load(program), dict[str, Any](step=step)
    if held_out and objective_of(config).rows == "prompts":
        result |= rate_sources(program, weights, held_out, checkpoint)
    elif held_out:
        sources = evaluate_sources(program, weights, held_out)
        summed = math.fsum(source["loss"] * source["tokens"] for source in sources.values())
        result |= scores_of(summed, sum(source["tokens"] for source in sources.values())) | {"sources": sources}
    if tasks:
        origin = checkpoint.manifest["origin"] if checkpoint else describe_origin(config.model)
        result["tasks"] = Examiner(tasks, tokenizer, origin).scores((program, weights))
    return result


def _published_config_for(run: str | Path, step: int | None, settings: Sequence[Any], mesh: str | None) -> Config:
    usual = {"parallel": {"zero": 3}, "train": {"precision": "fp32"}}
    return _checked(published_config(run, step, usual), published_config(run, step, usual, *settings, mesh=mesh))


def _config_for(checkpoint: Checkpoint, settings: Sequence[Any], mesh: str | None) -> Config:
    """The run's settings less its layout, which suited another machine. ZeRO-3 needs the least memory."""
    # Held-out loss is the cross-entropy, so it needs only the kind of rows, and not the code of the user's objective.
    rows = checkpoint.own_code.get("objective", {}).get("rows") or rows_for(checkpoint.config.train.objective)
    # Prompts have no loss, and only their own objective can rate the replies.
    is_rated = rows == "prompts" and "train.objective" not in stated_keys(*settings)
    own = (
        checkpoint.config
        if is_rated
        else with_usual_objective(checkpoint.config, "documents" if rows == "prompts" else rows)
    )
    saved = own.model_dump(mode="json", exclude={"mesh", "parallel", "cluster"})
    saved["model"] |= {"preset": None, "init_from": None}
    saved["checkpoint"] = {"load": str(checkpoint.folder)}  # YaRN then stretches this run's context.
    saved["lora"] |= {"init_from": None}
    saved["train"] |= {"micro_batch": None, "attention": "auto"}
    template = None if checkpoint.manifest["tokenizer"]["stored"] else checkpoint.config.data.chat_template
    saved["data"] |= {"tokenizer": checkpoint.tokenizer_spec, "chat_template": template, "phases": ()}
    saved["parallel"] = {"zero": 3}
    return _checked(load_config(saved), load_config(saved, *settings, mesh=mesh))


def _checked(base: Config, config: Config) -> Config:
    from jaxtrain.data.loader.sources import rows_in

    changes = changes_between(base, config)
    for key in changes:
        if key not in SETTINGS and key.partition(".")[0] not in (*SETTINGS, config.train.objective):
            raise InputError(f"{key} cannot be set for an evaluation. These can: {', '.join(SETTINGS)}.")
    if changes.keys() & {"data.eval", "train.tasks"}:  # The run's own files may not be here any more.
        held_out = {"holdout": 0} | ({} if "data.eval" in changes else {"eval": None})
        config = config.replace(data=held_out, train={} if "train.tasks" in changes else {"tasks": ()})
    if not (config.data.evaluates or config.train.tasks):
        raise InputError("there is no held-out data. Name some, as in data.eval=held_out.jsonl, or train.tasks.")
    if "data.eval" in changes and "train.objective" not in changes:
        # Any model can be measured on text or on the chosen answers of pairs, whatever it was trained on.
        rows = rows_in(config.data.eval_sources, config)
        config = config if rows == "prompts" else with_usual_objective(config, rows)
    if "train.global_batch" not in changes:
        config = config.replace(train={"global_batch": _rows_that_fit(config)})
    return config


def _rows_that_fit(config: Config) -> int:
    """The run's batch, rounded up to what the mesh divides. The result is the same at any size."""
    multiple = abs(config.mesh.batch_ranks * config.mesh.pp) * (config.train.micro_batch or 1)
    multiple = math.lcm(multiple, objective_of(config).repeats)
    return math.ceil(config.train.global_batch / multiple) * multiple


def _text(result: dict[str, Any]) -> str:
    from jaxtrain.monitoring.console import describe_evaluation  # It imports JAX, which --help does without.

    table = _table(result) if "perplexity" in result else []
    others = ({} if table else result.get("sources", {})) | result.get("tasks", {})
    return "\n".join([f"Step {result['step']}", *table, *itertools.starmap(describe_evaluation, others.items())])


def _table(result: dict[str, Any]) -> list[str]:
    rows = [*result["sources"].items(), *([("all", result)] if len(result["sources"]) > 1 else [])]
    width = max(len("source"), *(len(name) for name, _ in rows))
    lines = [f"{'source':<{width}}  {'loss':>8}  {'perplexity':>10}  {'tokens':>12}"]
    for name, row in rows:
        lines.append(f"{name:<{width}}  {row['loss']:8.4f}  {row['perplexity']:10.5g}  {row['tokens']:12,}")
    return lines


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("evaluate", __doc__)
    parser.add_argument("run", metavar="RUN_DIR", help="the --out folder of a run, or a Hugging Face folder or name")
    parser.add_argument("settings", nargs="*", metavar="section.key=value", default=[], help="such as data.eval=FILE")
    parser.add_argument("--step", type=int, help="the checkpoint to measure (default: the latest)")
    parser.add_argument("--mesh", help="such as dp=8,tp=8 (default: dp=-1, whatever the run trained on)")
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], help="run on this kind of device")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    exits.add_process_flags(parser)
    args = parser.parse_intermixed_args(argv)
    process = exits.process_from(args)
    with exits.failing_as(process):
        user_code.import_all(args.imports)
        result = evaluate(
            args.run, *args.settings, step=args.step, mesh=args.mesh, platform=args.platform, process=process
        )
    if process.rank == 0:
        print(to_json(result, indent=2) if args.json else _text(result))
    return 0


if __name__ == "__main__":
    sys.exit(main())
