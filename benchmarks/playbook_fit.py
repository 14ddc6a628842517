"""Cross-validates the planner on the playbook's runs, and with --write fits the two built-in playbook profiles."""

import argparse
from pathlib import Path

from jaxtrain import planner
from jaxtrain.planner.calibration.fitting import Accuracy, group_of, is_measured, score
from jaxtrain.planner.calibration.runs import MeasuredRuns

REPOSITORY = Path(__file__).resolve().parents[1]
CREDIT = (
    "Fitted to runs of nanotron on 8 to 512 H100s from the Ultra-Scale Playbook (Tazi, Mom, Zhao, Nguyen, Mekkouri, "
    "von Werra and Wolf; Hugging Face, 2025), with the network in its {state} state."
)


def cross_validate(runs: MeasuredRuns, base: str) -> Accuracy:
    """Predicts each (model, GPU count) group with a profile that was fitted to the other groups."""
    runs = runs.where(is_measured)
    pairs: list = []
    for group in dict.fromkeys(map(group_of, runs)):
        held_out = runs.where(lambda run, group=group: group_of(run) == group)
        fitted = planner.calibrate(runs.where(lambda run, group=group: group_of(run) != group), base)
        pairs += zip(held_out, planner.predict_runs(held_out, fitted), strict=True)
    return score(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", default=REPOSITORY.parent / "shared/playbook/runs.csv")
    parser.add_argument(
        "--write", action="store_true", help="rewrite jaxtrain/planner/hardware/clusters/playbook-*.yaml"
    )
    args = parser.parse_args()
    runs = planner.read_runs(args.runs)
    fitted = planner.calibrate(runs, "h100")
    print(f"Fitted to all: {planner.accuracy(runs, fitted)}")
    if args.write:
        for state, network in fitted.network_states.items():
            changes = {"name": f"playbook-{state}", "source": CREDIT.format(state=state), "network": network}
            profile = fitted.model_copy(update=changes | {"network_states": {}})
            (file := REPOSITORY / f"jaxtrain/planner/hardware/clusters/{profile.name}.yaml").unlink(missing_ok=True)
            planner.save_cluster(profile, file)
        return
    held_out = cross_validate(runs, "h100")
    print(f"Each group left out: {held_out}")
    for (model, gpus), share in held_out.picks.items():
        print(f"  {model} on {gpus} GPUs: the pick reaches {share:.0%}")


if __name__ == "__main__":
    main()
