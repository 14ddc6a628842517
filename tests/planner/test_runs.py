import csv
import io

import pytest

from jaxtrain import plan, planner
from jaxtrain.errors import InputError

CLEAN = """\
model,nodes,dp,tp,pp,zero,micro_batch,micro_batches,seq_len,network,status,tokens_per_s_per_gpu,peak_reserved_gib
playbook-1b,1,2,2,2,1,4,32,4096,slow,ok,35000.5,27.75
playbook-8b,2,2,8,1,0,64,2,4096,,oom,,
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "semicolons and decimal commas": EUROPEAN.encode(),
    "a title row": ("Runs, week 12;;;\n;;;\n" + EUROPEAN + ";;;\n").encode(),
    "other letter case": EUROPEAN.upper().replace("MICRO_BATCH;", "Micro Batch;").encode(),
    "a separator line": ("sep=;\n" + EUROPEAN).encode(),
    "grouped digits": EUROPEAN.replace("35000,5", "35.000,5").replace("4096", "4.096").encode(),
    "grouped with spaces": EUROPEAN.replace("35000,5", "35\u202f000,5").encode(),
    "grouped with commas": CLEAN.replace("35000.5", '"35,000.5"').replace("4096", '"4,096"').encode(),
    "Excel's UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "a title with a stray quote": ('"Runs, week 12\n' + CLEAN).encode(),
    "a wrapped header": CLEAN.replace("micro_batch,", '"micro\nbatch",').encode(),
    "old Mac line ends": CLEAN.replace("\n", "\r").encode(),
    "padded cells": CLEAN.replace(",", " , ").encode(),
    "a row of totals": (CLEAN + "Total,3,,,,,,,,,,35000.5,27.75\n").encode(),
    "short rows": CLEAN.replace("oom,,", "oom").encode(),
}


def read(tmp_path, content):
    (tmp_path / "runs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return planner.read_runs(tmp_path / "runs.csv")


def test_a_row_becomes_a_config_with_its_measurements(tmp_path):
    first, second = read(tmp_path, CLEAN)
    config = first.config
    assert (str(config.mesh), config.train.global_batch, config.micro_batches) == ("dp=2,tp=2,pp=2", 256, 32)
    assert (first.tokens_per_s_per_gpu, first.peak_gib, first.network) == (35000.5, 27.75, "slow")
    assert (second.status, second.tokens_per_s_per_gpu, second.config.model.layers) == ("oom", None, 32)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_spreadsheets_file_reads_like_the_clean_one(form, tmp_path):
    clean, saved = (planner.predicted_csv(read(tmp_path, text), "playbook-slow") for text in (CLEAN, SAVED_AS[form]))
    assert saved == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("playbook-8b", "playbook-9b", "line 3: .*Did you mean playbook-"),
        (",64,", ",sixty,", "line 3: micro_batch is 'sixty'"),
        (",64,", ",1.5,", "line 3: micro_batch is 1.5"),
        (",64,", ",0,", "line 3: micro_batch is 0"),
        (",64,", ",,", "line 3: micro_batch is empty"),
        (",2,1,4,", ",2,7,4,", "line 2: parallel.zero=7"),
        ("27.75", "-1", "line 2: peak_reserved_gib is -1"),
        ("27.75", "1e999", "line 2: peak_reserved_gib is '1e999'"),
        ("27.75", "27,75", "line 2: 14 cells under a header of 13"),
        (",ok,", ",okay,", "line 2: status is 'okay'. Did you mean ok"),
        ("1b,1,", "1b,4,", "line 2: nodes is 4"),
        (",2,1,4,", ",2,3,4,", "line 2: .*no zero=3. --trainer jaxtrain"),
        ("micro_batches", "passes", "no column micro_batches"),
        (",pp,", ",tp,", "line 1: the column tp appears twice"),
        (CLEAN, "", "no header row"),
        (CLEAN, CLEAN.splitlines()[0], "no runs"),
        (CLEAN, "PK\x03\x04", "Save it as CSV"),
        (CLEAN, "model;micro_batch;micro_batches;seq_len\ntiny;1;1;4.096", "could be 4.096 or 4096"),
    ],
)
def test_a_bad_table_names_its_line_and_fault(old, new, message, tmp_path):
    with pytest.raises(InputError, match=f"runs.csv.*{message}"):
        planner.predict_runs(read(tmp_path, CLEAN.replace(old, new)), "playbook-fast")


def test_a_sweeps_columns_override_the_preset(tmp_path):
    text = "model,gpus,pp,micro_batch,micro_batches,schedule,recompute,model.layers,parallel.chunks,data.train\n"
    runs = read(tmp_path, text + "tiny,2,2,1,4,Interleaved,none,12,3,gone.txt\n")
    config = runs.runs[0].config
    assert (config.model.layers, config.chunks, config.parallel.schedule) == (12, 3, "interleaved")
    # A sweep's rows are jaxtrain's, even on a profile that was fitted to nanotron.
    (forecast,) = planner.predict_runs(runs, "playbook-fast")
    assert forecast.tokens_per_s_per_gpu == pytest.approx(planner.predict(config, "playbook-fast").tokens_per_s_per_gpu)


@pytest.mark.parametrize("name", ["=1+1", "+x", "-2+3", "@sum", "'=1", "<script>", 'a,"b"\nc', "1,5"])
def test_a_name_stays_text_on_its_way_through(name, tmp_path):
    row = {"name": name, "model": "tiny", "micro_batch": 1, "micro_batches": 1, "loss": -1.5}
    runs = read(tmp_path, planner.write_csv(list(row), [row]))
    assert runs.runs[0].row.cells["name"] == name
    (written,) = csv.DictReader(io.StringIO(planner.predicted_csv(runs, "h100")))
    assert written["name"] in (name, f"'{name}")
    assert not written["name"].startswith(("=", "+", "-", "@"))
    assert written["loss"] == "-1.5"


def test_a_table_in_a_code_page_is_refused_until_the_flag_names_it(tmp_path, capsys):
    (path := tmp_path / "runs.csv").write_bytes(("Läufe\n" + EUROPEAN).encode("cp1252"))
    command = ["--predict", str(path), "--cluster", "playbook-slow"]
    assert plan.main(command) == 2
    assert "line 1: not UTF-8 text" in capsys.readouterr().err
    assert plan.main([*command, "--encoding", "windows-1252"]) == 0
    assert capsys.readouterr().out == planner.predicted_csv(read(tmp_path, CLEAN), "playbook-slow")
