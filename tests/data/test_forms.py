"""Every form of row, in every container."""

import csv
import io
import itertools
import json

import pyarrow
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet
import pytest

from jaxtrain.data import open_eval_data, prepare
from jaxtrain.data.store.writer import StoreWriter
from jaxtrain.data.tokenising import job
from jaxtrain.errors import InputError
from tests.data.helpers import as_bytes, chat, config_for, marked_store, open_data, stored, write_rows, write_tokenizer
from tests.data.templates import WITH_TOOLS

USER, REPLY = "<|start|>user:{}<|end|>", "<|start|>assistant:«{}<|end|>»"
CONTEXT, SYSTEM = REPLY.replace("«", "").replace("»", ""), "<|start|>system:of<|end|>"
ONE_TURN = USER.format("a") + REPLY.format("cat")
SECOND_ONLY = USER.format("a") + CONTEXT.format("dog") + ONE_TURN
TOOL = {"type": "function", "function": {"name": "pet"}}
CALLED = {"name": "pet", "arguments": {"kind": "cat"}}
SPELLED = CALLED | {"arguments": '{"kind":"cat"}'}
RESULT = {"role": "tool", "content": "42"}
WITH_A_CALL = (
    f"[{json.dumps(TOOL)}]" + USER.format("a") + REPLY.format('pet({"kind": "cat"})') + "<|start|>tool:42<|end|>"
)


def calling(**fields):
    return [*chat("a"), {"role": "assistant", "content": None, **fields}, RESULT]


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def second_only(**flag):
    messages = chat("a", "dog", "a", "cat")
    messages[1] |= flag
    return messages


FORMS = {
    "text": ({"text": 'a, "cat";\r\n東京'}, '«<s>a, "cat";\r\n東京</s>»'),
    "text with its own start and end": ({"text": "<s>cat</s>"}, "«<s>cat</s>»"),
    "completion": ({"prompt": "the", "completion": " cat"}, "<s>the« cat</s>»"),
    "completion inside a token": ({"prompt": "the ", "completion": "cat</s>"}, "<s>the« cat</s>»"),
    "empty completion": ({"prompt": "the", "completion": ""}, "<s>the«</s>»"),
    "chat completion": ({"prompt": chat("a", "dog", "a"), "completion": chat("", "cat")[1:]}, SECOND_ONLY),
    "messages": ({"messages": chat("a", "cat")}, ONE_TURN),
    "messages as a string": ({"messages": json.dumps(chat("a", "cat"))}, ONE_TURN),
    "parts": ({"messages": chat(*([{"type": "text", "text": t} for t in word] for word in ("a", "cat")))}, ONE_TURN),
    "weight": ({"messages": second_only(weight=0)}, SECOND_ONLY),
    "train flag": ({"messages": second_only(train=False)}, SECOND_ONLY),
    "tools": ({"messages": calling(tool_calls=[{"function": CALLED}]), "tools": [TOOL]}, WITH_A_CALL),
    "tools as strings": (
        {"messages": calling(tool_calls=json.dumps([{"function": SPELLED}])), "tools": json.dumps([TOOL])},
        WITH_A_CALL,
    ),
    "each tool a string": (
        {"messages": calling(tool_calls=[{"function": SPELLED}]), "tools": [json.dumps(TOOL)]},
        WITH_A_CALL,
    ),
    "OpenAI's functions": ({"messages": calling(function_call=SPELLED), "functions": [TOOL["function"]]}, WITH_A_CALL),
    "ShareGPT": ({"conversations": sharegpt(("human", "a"), ("gpt", "cat")), "system": "of"}, SYSTEM + ONE_TURN),
    "ShareGPT's tools": (
        {
            "conversations": sharegpt(("human", "a"), ("function_call", json.dumps(CALLED)), ("observation", "42")),
            "tools": json.dumps([TOOL]),
        },
        WITH_A_CALL,
    ),
    "Alpaca": ({"instruction": "a", "input": "", "output": "cat"}, ONE_TURN),
    "Alpaca with input": (
        {"instruction": "a", "input": "red", "output": "cat"},
        USER.format("a\n\nred") + REPLY.format("cat"),
    ),
    "Alpaca with history": (
        {"instruction": "a", "output": "cat", "system": "of", "history": [["a", "dog"]]},
        SYSTEM + SECOND_ONLY,
    ),
    "masks": (
        {"input_ids": [0, 2, 3, 1], "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]},
        "<s>«<|start|>»<|end|>«</s>»",
    ),
}


def write_csv(path, rows, spell=json.dumps, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), **dialect)
        writer.writeheader()
        writer.writerows(
            {name: cell if isinstance(cell, str) else spell(cell) for name, cell in row.items()} for row in rows
        )
    return path


def table_of(rows):
    """By way of JSON, since `Table.from_pylist` sorts nested keys before pyarrow 24."""
    return pyarrow.json.read_json(io.BytesIO("\n".join(map(json.dumps, rows)).encode()))


def write_parquet(path, rows):
    pyarrow.parquet.write_table(table_of(rows), path)
    return path


def write_saved_data_set(folder, rows):
    """As `save_to_disk` does, with what a later `map` leaves there."""
    folder.mkdir(parents=True)
    table = table_of(rows)
    for name in ("data-00000-of-00001.arrow", "cache-1f.arrow"):
        with pyarrow.ipc.new_stream(folder / name, table.schema) as writer:
            writer.write_table(table)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    (folder / "dataset_info.json").write_text("{}")
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_same_tokens_in_every_container(tmp_path, form):
    row, expected = FORMS[form]
    files = [
        write_rows(tmp_path / "a.jsonl", [row]),
        write_csv(tmp_path / "a.csv", [row]),
        write_csv(tmp_path / "pandas.tsv", [row], repr, delimiter="\t"),
        write_csv(tmp_path / "excel.CSV", [row], encoding="utf-8-sig", delimiter=";"),
        write_parquet(tmp_path / "a.parquet", [row]),
        write_saved_data_set(tmp_path / "saved", [row]),
    ]
    prepare(files, tmp_path / "out", write_tokenizer(tmp_path / "t", WITH_TOOLS))
    assert marked_store(tmp_path / "out") == [expected] * len(files)


def test_parquet_adds_no_nulls_and_its_json_columns_keep_theirs(tmp_path):
    rows = [
        {
            "messages": calling(tool_calls=[{"function": {"name": "pet", "arguments": {key: "red"}}}]),
            "tools": [{"name": "pet", "parameters": {key: {"type": "string"}}}],
        }
        for key in ("cat", "dog")
    ]
    tokenizer = write_tokenizer(tmp_path / "t", WITH_TOOLS)
    prepare(
        [write_rows(tmp_path / "a.jsonl", rows), write_parquet(tmp_path / "a.parquet", rows)], tmp_path / "a", tokenizer
    )
    assert marked_store(tmp_path / "a")[2:] == marked_store(tmp_path / "a")[:2]
    tools = pyarrow.array(['[{"name": "pet", "default": null}]'], pyarrow.json_())
    pyarrow.feather.write_feather(pyarrow.table({"messages": [chat("a", "cat")], "tools": tools}), tmp_path / "b.arrow")
    prepare(tmp_path / "b.arrow", tmp_path / "b", tokenizer)
    assert marked_store(tmp_path / "b") == ['[{"name": "pet", "default": null}]' + ONE_TURN]


@pytest.mark.parametrize("packed", [{"seq_lengths": [2, 3]}, {"position_ids": [0, 1, 0, 1, 2]}])
def test_a_packed_row_is_several_documents(tmp_path, packed):
    prepare(write_rows(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7, 8, 9]} | packed]), tmp_path / "out")
    assert stored(tmp_path / "out") == [[5, 6], [7, 8, 9]]


def test_a_row_of_two_forms_says_which_was_used_and_how_to_get_the_other(tmp_path):
    rows = [{"text": "x", "messages": chat("a", "b")}, *[{"text": "x", "prompt": "p", "completion": "c"}] * 2]
    path = write_rows(tmp_path / "a.jsonl", rows)
    notes = prepare(path, tmp_path / "out")["notes"]
    assert notes[0] == f"messages was used, not text (1 row; first at {path}, line 1)"
    assert notes[1].startswith(
        "text was used, not prompt and completion, which data.text_field=unused would use (2 rows"
    )
    prepare(path, tmp_path / "other", text_field="unused")
    assert stored(tmp_path / "other")[1:] == as_bytes("pc", "pc")


def test_bad_rows_are_skipped_counted_and_listed_if_asked(tmp_path):
    bad = [
        '{"text": "cut',
        '{"prompt": "alone"}',
        '{"prompt": "a", "completion": "b", "label": false}',
        json.dumps({"messages": chat("no reply")}),
        json.dumps({"messages": second_only(weight=0.5)}),
        json.dumps({"messages": chat("a", "b"), "tools": "[oops"}),
        json.dumps({"messages": chat("a", "b"), "chat_template_kwargs": {"add_generation_prompt": True}}),
    ]
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"text": "ok"}}\n{row}\n' for row in bad))
    with pytest.raises(InputError, match=r"line 2: not valid JSON.*data\.bad_rows=skip"):
        prepare(path, tmp_path / "out")
    made = prepare(path, tmp_path / "out", bad_rows="skip")
    assert stored(tmp_path / "out") == as_bytes("ok") * 7
    assert made["notes"][0] == f"7 bad rows left out; {tmp_path / 'out' / 'skipped.txt'} lists all"
    listed = (tmp_path / "out" / "skipped.txt").read_text().splitlines()
    assert [line.partition(": ")[0] for line in listed] == [f"{path}, line {number}" for number in range(2, 15, 2)]
    assert any("7 bad rows left out" in line for line in open_data(path, bad_rows="skip").summary(1))
    with pytest.raises(InputError, match="line 2"):  # The cache of the run that skipped is not this one's.
        open_data(path)
    path.write_text(bad[1])
    with pytest.raises(InputError, match=r"every row is bad.*line 1: a prompt with no completion"):
        open_data(path, bad_rows="skip")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,"two\nlines"\n2,a,b\n', "line 4: 3 cells where the header has 2"),
        ('text\n"never closed\nmore\n', "line 2: not valid CSV"),
        ("title,body\na,b\n", r'"title", "body".*data\.text_field'),
        ("""prompt,completion\n"[{'role': 'user'} {'role': 'user'}]",b\n""", "line 2: prompt is neither JSON nor"),
        ("text,text\na,b\n", "two columns are named text"),
    ],
)
def test_a_broken_table_is_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=rf"a\.csv.*{message}"):
        prepare(tmp_path / "a.csv", tmp_path / "out")


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        "sep=;\r\nMy notes;;\r\n Text ;Id;\r\nUn café très serré, s’il vous plaît;1;\r\n;;\r\n".encode("cp1252")
    )
    prepare(tmp_path / "a.csv", tmp_path / "out", encoding="windows-1252")
    assert stored(tmp_path / "out") == as_bytes("Un café très serré, s’il vous plaît")


def test_a_table_typed_with_spaces_after_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "a, b"\n2, c\n')
    prepare(tmp_path / "a.csv", tmp_path / "out")
    assert stored(tmp_path / "out") == as_bytes("a, b", "c")


def test_a_folder_is_read_without_what_lies_beside_its_data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, content in {
        "train.csv": "text\nab\n",
        "README.md": "# About",
        "args.bin": "\0",
        "sizes.csv": "n\n1",
    }.items():
        (folder / name).write_text(content)
    assert prepare(folder, tmp_path / "out")["notes"] == [
        "3 files left out as not data: args.bin, sizes.csv, README.md"
    ]
    assert stored(tmp_path / "out") == as_bytes("ab")


@pytest.mark.parametrize("layout", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/rows.jsonl"])
def test_a_folder_of_splits_trains_on_one_and_evaluates_on_another(tmp_path, layout):
    for split in ("train", "test", "validation"):
        write_rows(tmp_path / "set" / layout.format(split), [{"text": split}])
    notes = prepare(tmp_path / "set", tmp_path / "out")["notes"]
    assert stored(tmp_path / "out") == as_bytes("train")
    assert [note.partition(":")[0] for note in notes] == [
        f"1 file left out as the {name} split" for name in ("test", "validation")
    ]
    open_data(tmp_path / "set", eval=tmp_path / "set")
    batch = open_eval_data(config_for(tmp_path / "set", eval=tmp_path / "set", seq_len=10))["eval"].batches(1)[0](0, 1)
    assert bytes(batch["inputs"][0].tolist()) == b"validation"


def test_a_glob_that_takes_in_a_test_file_is_refused_and_a_list_is_obeyed(tmp_path):
    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.jsonl", [{"text": split}])
    with pytest.raises(InputError, match=r"test\.jsonl is named as held-out data.*name it by itself"):
        prepare(tmp_path / "*.jsonl", tmp_path / "out")
    assert prepare([tmp_path / "train.jsonl", tmp_path / "test.jsonl"], tmp_path / "out")["documents"] == 2


def test_an_interrupted_prepare_lists_each_skipped_row_once(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "ok"}, {"text": 5}] * 6)
    monkeypatch.setattr(job, "BATCH_CHARACTERS", 100)
    append, calls = StoreWriter.append, itertools.count()

    def append_until_interrupted(writer, *arguments):
        before = writer.manifest
        append(writer, *arguments)
        if next(calls) == 2:  # The batch is on disk, but not in the manifest.
            writer.manifest = before
            raise KeyboardInterrupt

    monkeypatch.setattr(StoreWriter, "append", append_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(path, tmp_path / "out", bad_rows="skip")
    assert prepare(path, tmp_path / "out", bad_rows="skip")["skipped_rows"] == 6
    assert next(calls) == 7
    assert len((tmp_path / "out" / "skipped.txt").read_text().splitlines()) == len(stored(tmp_path / "out")) == 6
