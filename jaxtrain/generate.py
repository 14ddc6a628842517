"""Sample text from a checkpoint or a Hugging Face model."""

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain.cli import command, command_parser
from jaxtrain.engine import generation
from jaxtrain.engine.generation import MOST_TOKENS, Question
from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.job import backend, exits, user_code
from jaxtrain.job.launchers import Process
from jaxtrain.text import Notify, to_stderr, without_controls

if TYPE_CHECKING:
    from jaxtrain.data import Tokenizer

DTYPES = ("fp32", "bf16")
Result = dict[str, Any]


def generate(
    run: str | Path,
    prompt: str | None = None,
    *,
    prompts: str | Path | None = None,
    step: int | None = None,
    chat: bool = False,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    dtype: str = "fp32",
    tokenizer: str | None = None,
    mesh: str | None = None,
    batch: int | None = None,
    encoding: str = UTF8,
    platform: str | None = None,
    process: Process | None = None,
    on_text: Callable[[str], None] | None = None,
    on_result: Callable[[Result], None] = lambda result: None,
    notify: Notify = to_stderr,
) -> Any:
    """The `text` and `ids` that follow `prompt`, with `step`, `prompt_ids`, and whether an end token `finished` it.

    `run` is a run's folder, or a Hugging Face folder or name. With `chat` or a `system` message, the prompt is a
    user's message. `on_text` is given the text piece by piece, as it is made. A Hugging Face model's own generation
    settings apply where none is given. With a file of `prompts`, it returns a list of such results, and gives each to
    `on_result` as soon as those before it are there.
    """
    for flag, value, valid, works in (
        ("--max-tokens", max_tokens, max_tokens is None or 1 <= max_tokens <= MOST_TOKENS, f"from 1 to {MOST_TOKENS}"),
        ("--temperature", temperature, temperature is None or 0 <= temperature < math.inf, "0 or more"),
        ("--top-k", top_k, top_k is None or top_k >= 1, "1 or more"),
        ("--top-p", top_p, top_p is None or 0 < top_p <= 1, "above 0 and at most 1"),
        ("--seed", seed, seed >= 0, "0 or more"),
        ("--batch", batch, batch is None or batch >= 1, "1 or more"),
        ("--dtype", dtype, dtype in DTYPES, " or ".join(DTYPES)),
    ):
        if not valid:
            raise InputError(f"{flag} is {value}, and must be {works}.")
    if (prompt is None) == (prompts is None) or (prompts and on_text):
        raise InputError("give either --prompt, whose text can stream, or a file of --prompts.")
    process, platform = process or Process(), backend.choose_platform(platform)
    notify = notify if process.rank == 0 else lambda message: None
    model, chat = generation.open_model(run, step, tokenizer, notify), chat or system is not None
    if system is not None:
        generation.check_system(model.tokenizer, system)
    if prompts is None:
        questions = [generation.encode_prompt(model.tokenizer, prompt or "", chat, system)]
    else:
        questions = generation.encode_file(model.tokenizer, prompts, chat, system, encoding)
    given = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    given = {key: value for key, value in given.items() if value is not None}
    for_length = functools.cache(lambda tokens: generation.decoding_of(model, tokens, given))
    decodings = [for_length(len(it.ids)) for it in questions]
    generation.check_prompts(model, questions, decodings[0].max_tokens, notify)
    placed = generation.place(model, dtype, mesh, platform, process, notify)

    from jaxtrain.sampling.scheduling import Request

    requests = [Request(it.ids, decodings[row].max_tokens, (seed, 0, row)) for row, it in enumerate(questions)]
    rules = generation.rules_for(model, decodings[0], any(it.is_chat for it in questions), batch)
    stream = _Stream(model.tokenizer, questions[0], rules.stop_ids, on_text) if on_text else None
    results: list[Result] = []
    for question, reply in zip(questions, placed.replies(requests, rules, stream), strict=True):
        ids = reply.ids[: len(reply.ids) - reply.finished]
        text = _text_after(model.tokenizer, question, ids)
        results.append(
            {"step": model.step, "text": text, "ids": ids, "prompt_ids": question.ids, "finished": reply.finished}
        )
        on_result(results[-1])
    if stream:
        stream.show(results[0]["text"])
    return results[0] if prompts is None else results


def _text_after(codec: "Tokenizer", question: Question, ids: list[int]) -> str:
    # Some tokenizers drop the space at the start of what they decode, so the prompt's last token goes in front.
    context = question.ids[-1:] if not question.is_chat and "\ufffd" not in codec.decode(question.ids[-1:]) else []
    return codec.decode(context + ids)[len(codec.decode(context)) :]


@dataclasses.dataclass
class _Stream:
    """Turns tokens into pieces of text as they come."""

    codec: "Tokenizer"
    question: Question
    stop_ids: Sequence[int]
    on_text: Callable[[str], None]
    ids: list[int] = dataclasses.field(default_factory=list)
    shown: int = 0

    def __call__(self, token: int) -> None:
        if token not in self.stop_ids:
            self.ids.append(token)
            # A character may span tokens, and reads as U+FFFD until its last one is there.
            self.show(_text_after(self.codec, self.question, self.ids).rstrip("\ufffd"))

    def show(self, whole: str) -> None:
        self.on_text(whole[self.shown :])
        self.shown = max(self.shown, len(whole))


def _show(text: str) -> None:
    """A model's control characters must not steer the terminal."""
    if sys.stdout.isatty():
        text = without_controls(text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("generate", __doc__)
    parser.add_argument("run", metavar="RUN_DIR", help="the --out folder of a run, or a Hugging Face folder or name")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--prompt", metavar="TEXT", help="the text to continue")
    asked.add_argument("--prompts", metavar="FILE", help="rows with a prompt or messages, or a prompt on each line")
    parser.add_argument("--step", type=int, help="the checkpoint to use (default: the latest)")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, by the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message before the prompt; implies --chat")
    parser.add_argument("--max-tokens", type=int, help="stop after this many (default: 100)")
    parser.add_argument(
        "--temperature", type=float, help="0 takes the likeliest token (default: 0.8, or a Hugging Face model's own)"
    )
    parser.add_argument("--top-k", type=int, help="draw from this many of the likeliest tokens")
    parser.add_argument("--top-p", type=float, help="draw from the likeliest that hold this probability")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same text (default: 0)")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="bf16 halves the memory (default: fp32)")
    parser.add_argument("--tokenizer", help="a file, folder or name, in place of the run's own")
    parser.add_argument("--mesh", help="such as dp=2,tp=4 (default: one device)")
    parser.add_argument("--batch", type=int, help="the most replies under way at once (default: what memory holds)")
    parser.add_argument("--encoding", default=UTF8, help="of the file of prompts (default: utf-8)")
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], help="run on this kind of device")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each prompt, with the token ids")
    exits.add_process_flags(parser)
    args = parser.parse_args(argv)
    process, as_json = exits.process_from(args), args.json
    options = {
        key: it for key, it in vars(args).items() if key not in ("coordinator", "processes", "rank", "json", "imports")
    }
    show = _show if process.rank == 0 else lambda text: None
    with exits.failing_as(process):
        user_code.import_all(args.imports)
        if as_json or args.prompts:
            generate(
                **options,
                process=process,
                on_result=lambda it: show(f"{json.dumps(it)}\n" if as_json else f"{it['text']}\n\n"),
            )
            return 0
        # A plain prompt is shown in front of its continuation, but not before it has been accepted.
        pending = [] if args.chat or args.system is not None else [args.prompt]
        generate(**options, process=process, on_text=lambda text: show(pending.pop() + text if pending else text))
    show("\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
