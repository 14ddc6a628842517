"""Make one offline HTML page from runs, a folder of runs, a sweep's folder or a CSV of runs."""

import sys
from collections.abc import Sequence

from jaxtrain.cli import command, command_parser
from jaxtrain.job import user_code


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("report", __doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="runs' folders, a folder of runs, a sweep or a CSV")
    parser.add_argument("--out", default="report.html", metavar="FILE.html", help="default: report.html")
    parser.add_argument(
        "--cluster",
        metavar="NAME_OR_FILE",
        help="the GPUs of a CSV's runs, to work out a missing MFU (default: h100, if it has no mfu column)",
    )
    parser.add_argument("--encoding", help="of a CSV with no byte-order mark, such as windows-1252 (default: utf-8)")
    args = parser.parse_intermixed_args(argv)
    user_code.import_all(args.imports)

    from jaxtrain import viz

    page = viz.report(args.paths, args.cluster, args.encoding)
    page.save(args.out)
    for note in page.notes:
        print(note)
    print(f"Wrote {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
