"""From users' files to batches: readers, tokenizers, the token store and the Grain loader.

`raw` reads records, `store` keeps tokens, `tokenising` turns the one into the other, and `loader` cuts them into rows.
"""

from jaxtrain.data.loader.fingerprints import describe_difference
from jaxtrain.data.loader.held_out import EvalData, open_eval_data
from jaxtrain.data.loader.sources import Sources, check_files, tokenizer_spec
from jaxtrain.data.loader.training import DataPosition, StepRows, TrainingData, open_training_data
from jaxtrain.data.tokenising.preparation import prepare
from jaxtrain.data.tokenising.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "DataPosition",
    "EvalData",
    "Sources",
    "StepRows",
    "Tokenizer",
    "TrainingData",
    "check_files",
    "describe_difference",
    "load_tokenizer",
    "open_eval_data",
    "open_training_data",
    "prepare",
    "tokenizer_spec",
]
