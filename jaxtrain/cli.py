"""What the commands share: `--import`, the RUN arguments and the handling of bad input."""

import argparse
import errno
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrain.config import Config, load_config
from jaxtrain.errors import InputError, Unreachable
from jaxtrain.job.cpu_memory import owning_the_process

Main = Callable[[Sequence[str] | None], int]


def command(main: Main) -> Callable[..., int]:
    """Turns bad input into one message and exit status 2, with no traceback."""

    @functools.wraps(main)
    def guarded(argv: Sequence[str] | None = None) -> int:
        try:
            with owning_the_process():
                return main(argv)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except Unreachable as error:  # Not bad input, so a launcher tries again.
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            # The reader, `head` say, has had enough. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except OSError as error:
            if error.errno != errno.EIO:  # A failing disk is no fault of the program's.
                raise
            print(f"error: {error}", file=sys.stderr)
            return 1

    return guarded


def command_parser(name: str, description: str | None, **options: Any) -> argparse.ArgumentParser:
    """A parser with `--import`. The command gives `args.imports` to `user_code.import_all` before any other work."""
    parser = argparse.ArgumentParser(prog=f"jaxtrain {name}", description=description, allow_abbrev=False, **options)
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE_OR_FILE",
        help="import your own code first, so that it can register a model family or an objective; may be repeated",
    )
    return parser


def run_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """A parser for `[CONFIG.yaml] [--mesh ...] [--platform ...] [section.key=value ...]`.

    Parse with `parse_intermixed_args`, so that settings may stand on either side of a flag.
    """
    parser = command_parser(name, description)
    parser.add_argument(
        "run", nargs="*", metavar="CONFIG.yaml | section.key=value", help="settings; later ones override earlier ones"
    )
    parser.add_argument("--mesh", help="such as dp=8,tp=8; the axes are dp, tp, cp, pp and ep (default: dp=-1)")
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], help="run on this kind of device")
    return parser


def config_from(args: argparse.Namespace) -> Config:
    return load_config(*args.run, mesh=args.mesh)
