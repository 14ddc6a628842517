"""Sample text from a checkpoint or a Hugging Face model, on one device."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.cli import command, command_parser
from jaxtrain.engine.generation import MOST_TOKENS, check_prompt, decoding_of, draw_tokens, encode_prompt, open_model
from jaxtrain.errors import InputError
from jaxtrain.job import backend, user_code
from jaxtrain.job.launchers import Process
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.text import Notify, to_stderr, without_controls

DTYPES = ("fp32", "bf16")


def generate(
    run: str | Path,
    prompt: str,
    *,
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
    platform: str | None = None,
    on_text: Callable[[str], None] | None = None,
    notify: Notify = to_stderr,
) -> dict[str, Any]:
    """The `text` and `ids` that follow `prompt`, with `step`, `prompt_ids`, and whether an end token `finished` it.

    `run` is a run's folder, or a Hugging Face folder or name. With `chat` or a `system` message, the prompt is a
    user's message. `on_text` is given the text piece by piece, as it is made. A Hugging Face model's own generation
    settings apply where none is given.
    """
    for flag, value, valid, works in (
        ("--max-tokens", max_tokens, max_tokens is None or 1 <= max_tokens <= MOST_TOKENS, f"from 1 to {MOST_TOKENS}"),
        ("--temperature", temperature, temperature is None or 0 <= temperature < math.inf, "0 or more"),
        ("--top-k", top_k, top_k is None or top_k >= 1, "1 or more"),
        ("--top-p", top_p, top_p is None or 0 < top_p <= 1, "above 0 and at most 1"),
        ("--seed", seed, seed >= 0, "0 or more"),
        ("--dtype", dtype, dtype in DTYPES, " or ".join(DTYPES)),
    ):
        if not valid:
            raise InputError(f"{flag} is {value}, and must be {works}.")
    platform = backend.choose_platform(platform)
    model = open_model(run, step, tokenizer, notify)
    codec, chat = model.tokenizer, chat or system is not None
    prompt_ids = encode_prompt(codec, prompt, chat, system)
    given = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    decoding = decoding_of(model, len(prompt_ids), {key: value for key, value in given.items() if value is not None})
    check_prompt(model, prompt_ids, decoding.max_tokens, notify)
    backend.connect(platform, Process(), ClusterConfig(), 1, notify)
    stops = model.stop_ids + (codec.turn_end_ids if chat else [])
    # Some tokenizers drop the space at the start of what they decode, so the prompt's last token goes in front.
    context = prompt_ids[-1:] if not chat and "\ufffd" not in codec.decode(prompt_ids[-1:]) else []
    skipped, ids, shown = len(codec.decode(context)), [], 0
    for token in draw_tokens(model, model.load(dtype), prompt_ids, decoding, seed, stops):
        ids.append(token)
        if on_text:
            # A character may span tokens, and reads as U+FFFD until its last one is there.
            whole = codec.decode(context + ids)[skipped:].rstrip("\ufffd")
            on_text(whole[shown:])
            shown = max(shown, len(whole))
    text = codec.decode(context + ids)[skipped:]
    if on_text:
        on_text(text[shown:])
    finished = len(ids) < decoding.max_tokens
    return {"step": model.step, "text": text, "ids": ids, "prompt_ids": prompt_ids, "finished": finished}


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
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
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
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], help="run on this kind of device")
    parser.add_argument("--json", action="store_true", help="print one JSON document, with the token ids")
    options = vars(parser.parse_args(argv))
    user_code.import_all(options.pop("imports"))
    if options.pop("json"):
        print(json.dumps(generate(**options)))
        return 0
    # A plain prompt is shown in front of its continuation, but not before it has been accepted.
    pending = [] if options["chat"] or options["system"] is not None else [options["prompt"]]
    generate(**options, on_text=lambda text: _show(pending.pop() + text if pending else text))
    print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
