"""The planner's figures for a sweep's trials."""

from jaxtrain import planner
from jaxtrain.errors import InputError
from jaxtrain.experiments.folder import TrialRow, layout_columns
from jaxtrain.experiments.sweep_file import SweepFile, SweepTrial


def predict_trials(trials: list[SweepTrial], cluster: str, file: SweepFile) -> list[TrialRow]:
    """The columns to add to each trial's row."""
    profile = planner.load_cluster(cluster)
    if profile.gpus_per_node != file.gpus_per_node:
        raise InputError(
            f"cluster {profile.name} has {profile.gpus_per_node} GPUs a node, but the sweep has "
            f"gpus_per_node={file.gpus_per_node}. Add gpus_per_node: {profile.gpus_per_node} to the sweep file."
        )
    return [{} if trial.problem else _predict(trial, profile) for trial in trials]


def _predict(trial: SweepTrial, cluster: planner.Cluster) -> TrialRow:
    assert trial.config and trial.gpus
    try:
        config = trial.config
        if config.mesh.auto:
            config = planner.plan(config, trial.gpus, cluster, top=1).best.config
        prediction = planner.predict(config, cluster)
    except InputError as error:
        return {"reason": f"no prediction: {error}"}
    return layout_columns(config, cluster.gpus_per_node) | {
        "predicted_tokens_per_s_per_gpu": prediction.tokens_per_s_per_gpu,
        "predicted_peak_gib": prediction.peak_gib,
        "predicted_mfu": prediction.mfu,
        "predicted_fits": prediction.fits,
    }
