"""Check devices, hosts and storage, measure their speed, and write a cluster profile for `plan`."""

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.cli import command, command_parser
from jaxtrain.diagnostics import nccl_log
from jaxtrain.diagnostics.output import DEFAULT_PROFILE, describe, profile_path
from jaxtrain.errors import InputError
from jaxtrain.job import exits, user_code
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.text import to_stderr


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("doctor", __doc__)
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"the profile to write (default: {DEFAULT_PROFILE})")
    parser.add_argument("--storage", action="append", metavar="DIR", help="a folder that all must share (default: .)")
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], help="check this kind of device")
    parser.add_argument("--cpu-devices", type=int, default=2, metavar="N", help="simulated per process (default: 2)")
    parser.add_argument("--largest-mib", type=float, metavar="MIB", help="largest message (default: 1024; 4 on CPU)")
    parser.add_argument("--startup-timeout-s", type=float, default=300, metavar="S", help="to join (default: 300)")
    parser.add_argument("--stall-timeout-s", type=int, default=600, metavar="S", help="for one check (default: 600)")
    parser.add_argument("--full", action="store_true", help="also verify along each axis, and time a short run")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    exits.add_process_flags(parser)
    args = parser.parse_args(argv)
    limits = {"cpu_devices": 256, "largest_mib": 4096, "startup_timeout_s": 10**6, "stall_timeout_s": 10**6}
    for name, most in limits.items():
        if (value := getattr(args, name)) is not None and not 0 < value <= most:
            raise InputError(f"--{name.replace('_', '-')} {value:g} is not above 0 and at most {most}. 2 would work.")
    process = exits.process_from(args)
    settings = ClusterConfig(startup_timeout_s=args.startup_timeout_s, stall_timeout_s=args.stall_timeout_s)
    notify = to_stderr if process.rank == 0 else lambda message: None
    with exits.failing_as(process), nccl_log.listening() if args.full else contextlib.nullcontext() as network:
        user_code.import_all(args.imports)
        out = profile_path(args.out)
        from jaxtrain.diagnostics.diagnosis import diagnose
        from jaxtrain.job import coordination
        from jaxtrain.planner import save_cluster

        diagnosis = diagnose(
            args.storage or ["."],
            args.platform,
            largest_mib=args.largest_mib,
            cpu_devices=args.cpu_devices,
            settings=settings,
            process=process,
            notify=notify,
        )
        full = None
        try:
            with coordination.failing_together():
                if process.rank == 0:
                    save_cluster(diagnosis.profile, out)
            notify(f"Wrote {out}: give it to `jaxtrain plan` as --cluster.")
            if network:
                from jaxtrain.engine.acceptance import accept

                full = accept(diagnosis, network(), settings, process, notify)
                diagnosis.problems += full.problems
        except Exception as error:
            diagnosis.problems.append(f"doctor could not finish ({type(error).__name__}).")
            raise
        finally:  # What was found so far may explain a failure.
            if process.rank == 0 and args.json:
                document = diagnosis.to_json() | ({"full": full.to_json()} if full else {})
                print(json.dumps(document, indent=2), flush=True)
            elif process.rank == 0:
                print(describe(diagnosis, full.lines() if full else ()), flush=True)
    return 1 if diagnosis.problems else 0


if __name__ == "__main__":
    sys.exit(main())
