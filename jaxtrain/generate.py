"""Sample text from a checkpoint or a Hugging Face model, on one device."""

import json
import re
import sys
from collections.abc import Sequence

from jaxtrain.cli import command, command_parser
from jaxtrain.engine.generation import DTYPES, generate
from jaxtrain.job import user_code

__all__ = ["generate", "main"]


def _show(text: str) -> None:
    """A model's control characters must not steer the terminal."""
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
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
