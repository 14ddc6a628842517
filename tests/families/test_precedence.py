import dataclasses
import json

import pytest

from jaxtrain.huggingface import architectures


@pytest.mark.parametrize("text", [{}, {"model_type": "gemma3_text"}])
def test_a_users_type_takes_the_multimodal_folders_that_it_names(tmp_path, monkeypatch, text):
    built_in = architectures.all_families()
    family, kind = architectures.find_model_type({"model_type": "gemma3_text"})
    own = dataclasses.replace(
        family, name="own", is_built_in=False, model_types=(dataclasses.replace(kind, name="own_text"),)
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert architectures.read_config(str(tmp_path))["model_type"] == "gemma3_text"
    monkeypatch.setattr(architectures, "all_families", lambda: {**built_in, "own": own})
    assert architectures.read_config(str(tmp_path))["model_type"] == "own_text"
