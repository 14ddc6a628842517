"""Hugging Face models. `hub`, `configs` and `peft` know no family, so the families are written with them.

`architectures` finds the family of a `config.json`, and `weights` reads that family's weights from the tensors.
"""
