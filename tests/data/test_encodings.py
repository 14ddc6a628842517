"""No file is decoded by a guess."""

import pytest

from jaxtrain.config import load_config
from jaxtrain.errors import InputError
from jaxtrain.prepare import main
from tests.data.helpers import as_bytes, open_data, read_steps, stored

CONTAINERS = {"a.csv": "text\n{}\n", "a.jsonl": '\n{{"text": "{}"}}\n', "a.txt": "\n{}"}


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize(
    ("text", "codec", "label"),
    [
        ("北京", "gbk", "gbk"),
        ("東京です", "shift_jis", "shift_jis"),
        ("①東京", "cp932", "cp932"),
        ("Łódź", "cp1250", "windows-1250"),
        ("café", "mac_roman", "macintosh"),
        ("café", "cp1252", "windows-1252"),
        ("서울", "euc_kr", "EUC-KR"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, capsys, name, text, codec, label):
    (path := tmp_path / name).write_bytes(CONTAINERS[name].format(text).encode(codec))
    command = [str(path), "--out", str(tmp_path / "out"), "--text-documents", "line", "--bad-rows", "skip"]
    assert main(command) == 2
    said = capsys.readouterr().err
    assert f"{name}, line 2: not UTF-8 text" in said and "data.encoding=windows-1252" in said
    assert main([*command, "--encoding", label]) == 0
    assert stored(tmp_path / "out") == as_bytes(text)


def test_a_run_reads_its_files_by_the_key_and_no_cache_outlives_a_change_of_it(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"text\ncaf\xe9\n")
    for encoding, text in (("windows-1252", "café"), ("windows-1251", "cafй")):
        assert bytes(read_steps(open_data(path, encoding=encoding), 1)[0]["inputs"][0, :5].tolist()).decode() == text


@pytest.mark.parametrize("name", ["ansi", "base64", "", "\0"])
def test_an_unknown_encoding_is_refused_with_names_that_work(name):
    with pytest.raises(InputError, match=r"data\.encoding=.*no such encoding.*windows-1252") as refusal:
        load_config({"data": {"encoding": name}})
    for advised in str(refusal.value).partition("as would ")[2].rstrip(".").replace(" or ", ", ").split(", "):
        assert load_config(f"data.encoding={advised}").data.encoding == advised
