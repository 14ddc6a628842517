"""Compares what a saved position in the data rested on with what a run has now."""

import json
from typing import Any

from jaxtrain.settings.data import SYNTHETIC
from jaxtrain.settings.number_ranges import read_ranges, spelled
from jaxtrain.text import counted

Fingerprint = dict[str, Any]

_MISREAD = (
    ". If neither has changed, an earlier jaxtrain misread these files and the run has trained on wrong tokens: "
    "jaxtrain preview shows the right ones, and a new --out folder starts again on them"
)


def rows_version(saved: Fingerprint) -> int:
    return saved.get("rows", 1)


def describe_difference(saved: Fingerprint, current: Fingerprint, step: int | None = None) -> str | None:
    """Why a run saved with one fingerprint cannot go on with the other, or None if it can.

    Given the number of steps done, the mixture may differ in the steps still to come.
    """
    if saved.get("version") != current["version"]:
        return f"the data was ordered by version {saved.get('version')} of the loader, and this is {current['version']}"
    differences = list(_changed_settings(saved, current).values())
    before, now = saved["sources"], current["sources"]
    if before.keys() != now.keys():
        listed = [", ".join(sources) if len(sources) > 1 else "one source" for sources in (before, now)]
        differences.append(f"data.train had {listed[0]} and now has {listed[1]}")
    for name in (name for name in now if name in before and before[name]["digest"] != now[name]["digest"]):
        sizes = [
            counted(each[name]["tokens"], "token") if each[name]["tokens"] else SYNTHETIC for each in (before, now)
        ]
        what = f"{name} in data.train" if len(now) > 1 else "data.train"
        differences.append(f"{what} has other content or another tokenizer ({sizes[0]} then, {sizes[1]} now){_MISREAD}")
    for name in (name for name in now if name in before and not differences):
        was, becomes = (each[name].get("left_out", "none") for each in (before, now))
        if was != becomes:
            differences.append(
                f"the documents left out of data.train or cut short were {was} and are now {becomes} "
                "(see data.long_documents)"
            )
    if not differences and (change := _first_change(saved["mixtures"], current["mixtures"])):
        first, old, new = change
        if step is None or first <= step:
            differences.append(
                f"the weights of data.train at step {first} were {old} and are now {new} "
                "(an entry of data.phases can change them from a later step)"
            )
    if step and (trained := _first_newly_skipped(saved, current)) and trained <= step:
        differences.append(
            f"data.skip_steps now has step {trained}, which has been trained (data.skip_steps="
            f"{_skips_from(saved, current, step + 1) or 'null'} would work; to train that step again without its "
            "batch, move the checkpoints from that step on out of the folder)"
        )
    return "; ".join(differences) or None


def why_all_start_again(saved: Fingerprint, current: Fingerprint) -> str | None:
    """What keeps a branch from going on in any source. A new `data.seq_len` does not."""
    if saved.get("version") != current["version"]:
        return describe_difference(saved, current)
    return "; ".join(text for key, text in _changed_settings(saved, current).items() if key != "data.seq_len") or None


def same_sources(saved: Fingerprint, current: Fingerprint) -> dict[str, str]:
    """For each source whose content the saved run had too, its name there. A source of the same name comes first."""
    before, found = dict(saved["sources"]), {}
    for by_name in (True, False):
        for name, source in current["sources"].items():
            alike = [
                old for old in before if before[old]["digest"] == source["digest"] and (old == name or not by_name)
            ]
            if alike and name not in found:
                found[name] = alike[0]
                del before[alike[0]]
    return found


def _changed_settings(saved: Fingerprint, current: Fingerprint) -> dict[str, str]:
    return {
        key: f"{key} was {json.dumps(saved['settings'][key])} and is now {json.dumps(value)}"
        for key, value in current["settings"].items()
        if saved["settings"][key] != value
    }


def _first_newly_skipped(saved: Fingerprint, current: Fingerprint) -> int | None:
    for first, last in current.get("skip_steps", []):
        step = next((end + 1 for start, end in saved.get("skip_steps", []) if start <= first <= end), first)
        if step <= last:
            return step
    return None


def _skips_from(saved: Fingerprint, current: Fingerprint, step: int) -> str:
    """The steps that were skipped before `step`, and those that are asked for from it on."""
    past = [(first, min(last, step - 1)) for first, last in saved.get("skip_steps", []) if first < step]
    coming = [(max(first, step), last) for first, last in current["skip_steps"] if last >= step]
    return spelled(read_ranges("data.skip_steps", past + coming))


def _first_change(saved: list[Any], current: list[Any]) -> tuple[int, Any, Any] | None:
    for step in sorted({first for first, _ in saved + current}):
        old, new = ([weights for first, weights in mixtures if first <= step][-1] for mixtures in (saved, current))
        if old != new:
            return step, old, new
    return None
