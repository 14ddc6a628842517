"""Tokenise files once, into a store that data.train can name. Interrupted, the same command goes on."""

import json
import shlex
import sys
from collections.abc import Sequence

from jaxtrain.cli import command, command_parser
from jaxtrain.job import user_code


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("prepare", __doc__)
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILES",
        help="text, JSON Lines, CSV, Parquet or Arrow; folders; globs; DIR, to check it",
    )
    add("--tokenizer", metavar="T", help="bytes, a tokenizer.json, its folder or a Hugging Face name (default: bytes)")
    add("--out", required=True, metavar="DIR", help="the store's folder")
    add("--text-field", default="text", metavar="NAME", help="the field that holds a row's text (default: text)")
    add(
        "--text-documents",
        choices=["file", "paragraph", "line"],
        default="file",
        help="what one document is in plain text (default: file)",
    )
    add("--encoding", default="utf-8", help="of files with no byte-order mark, such as windows-1252 (default: utf-8)")
    add("--chat-template", metavar="T", help="a Jinja file, another tokenizer's folder or name, or plain")
    add("--bad-rows", choices=["error", "skip"], default="error", help="stop at a bad row, or list it and go on")
    add(
        "--objective",
        metavar="NAME",
        help="read the documents or the pairs that it trains on (default: as the first row)",
    )
    add("--overwrite", action="store_true", help="replace the store in DIR")
    add("--json", action="store_true", help="print the summary as JSON")
    args = parser.parse_intermixed_args(argv)
    user_code.import_all(args.imports)

    from jaxtrain.data import prepare
    from jaxtrain.text import counted

    made = prepare(
        args.files,
        args.out,
        args.tokenizer,
        text_field=args.text_field,
        text_documents=args.text_documents,
        overwrite=args.overwrite,
        chat_template=args.chat_template,
        bad_rows=args.bad_rows,
        objective=args.objective,
        encoding=args.encoding,
    )
    if args.json:
        print(json.dumps(made, indent=2))
        return 0
    settings = [f"data.train={made['store']}", f"model.vocab={made['vocab']}"]
    objective = args.objective or made["objective"]
    settings += [f"train.objective={objective}"] * (objective != "next_token")
    settings += [f"data.accept_dropped={','.join(made['dropped'])}"] * bool(made["dropped"])
    lead = "A run refuses to lose those parts. Mend that, or accept it with" if made["dropped"] else "Train with"
    print(
        f"{counted(made['tokens'], 'token')} in {counted(made['documents'], 'document')} "
        f"(the longest has {made['longest_document']:,}) from {counted(made['files'], 'file')}",
        *made["notes"],
        f"{lead}: {shlex.join(['jaxtrain', 'train', *user_code.flags(args.imports), *settings])}",
        sep="\n",
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
