"""Predicts a layout's memory and speed, and searches for the best one. It traces the model, but touches no device."""

from jaxtrain.planner.budget import Scaling, scaling, suggest_hyperparameters
from jaxtrain.planner.calibration.fitting import accuracy, calibrate
from jaxtrain.planner.calibration.measured import predict_runs, predicted_csv
from jaxtrain.planner.calibration.runs import read_runs, read_table
from jaxtrain.planner.calibration.spreadsheet import Sheet, write_csv
from jaxtrain.planner.hardware.profiles import CLUSTERS, Cluster, cluster_for_device, load_cluster, save_cluster
from jaxtrain.planner.laws.ladder import fit_ladder
from jaxtrain.planner.prediction import Prediction, predict
from jaxtrain.planner.search import Plan, plan

__all__ = [
    "CLUSTERS",
    "Cluster",
    "Plan",
    "Prediction",
    "Scaling",
    "Sheet",
    "accuracy",
    "calibrate",
    "cluster_for_device",
    "fit_ladder",
    "load_cluster",
    "plan",
    "predict",
    "predict_runs",
    "predicted_csv",
    "read_runs",
    "read_table",
    "save_cluster",
    "scaling",
    "suggest_hyperparameters",
    "write_csv",
]
