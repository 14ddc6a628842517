import dataclasses
import json

from jaxtrain.huggingface import architectures


def test_a_users_type_takes_a_multimodal_folder_that_does_not_name_its_text_model(tmp_path, monkeypatch):
    built_in = architectures.all_families()
    family, kind = architectures.find_model_type({"model_type": "gemma3_text"})
    own = dataclasses.replace(family, name="own", model_types=(dataclasses.replace(kind, name="own_text"),))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": {}}))
    assert architectures.read_config(str(tmp_path))["model_type"] == "gemma3_text"
    monkeypatch.setattr(architectures, "all_families", lambda: {**built_in, "own": own})
    assert architectures.read_config(str(tmp_path))["model_type"] == "own_text"
