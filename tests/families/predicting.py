"""Multi-token prediction in plain PyTorch, around a `transformers` model, under the publishers' tensor names."""

import copy
import json

import safetensors.torch
import torch
from torch import nn

from tests.huggingface_models import save_model

DEEPSEEK = {"token": "enorm", "state": "hnorm", "join": "eh_proj", "out": "shared_head.norm", "blocks.0": ""}
QWEN = {"token": "pre_fc_norm_embedding", "state": "pre_fc_norm_hidden", "join": "fc", "out": "norm"}
QWEN["blocks.0"] = "layers.0"
NEMOTRON = {"token": "layers.0.enorm", "state": "layers.0.hnorm", "join": "layers.0.eh_proj"}
NEMOTRON |= {"out": "layers.1.final_layernorm", "blocks.0": "layers.0", "blocks.1": "layers.1"}


class Predictor(nn.Module):
    def __init__(self, model, blocks):
        super().__init__()
        norm, width = getattr(model.model, "norm", None) or model.model.norm_f, model.config.hidden_size
        self.token, self.state, self.out = (copy.deepcopy(norm) for _ in range(3))
        self.join = nn.Linear(2 * width, width, bias=False)
        self.blocks = nn.ModuleList(map(copy.deepcopy, blocks))

    def forward(self, body, state, ids):
        x = self.join(torch.cat([self.token(body.get_input_embeddings()(ids)), self.state(state)], -1))
        length = ids.shape[1]
        given = {"attention_mask": torch.full((length, length), -1e30).triu(1)[None, None]}
        if hasattr(body, "rotary_emb"):
            positions = torch.arange(length)[None]
            is_3d = "qwen3_5" in body.config.model_type
            given["position_embeddings"] = body.rotary_emb(x, positions.expand(3, 1, -1) if is_3d else positions)
        for block in self.blocks:
            x = block(x, **given)
        return self.out(x)


class Predicting(nn.Module):
    def __init__(self, folder, kind, count=1):
        super().__init__()
        self.model = model = save_model(folder, kind, max_shard_size="1GB")
        layers, self.config = model.model.layers, model.config
        if kind == "nemotron_h":
            blocks = [next(it for it in layers if hasattr(it.mixer, part)) for part in ("q_proj", "experts")]
        else:
            has_experts = any(hasattr(it.mlp, "experts") for it in layers)
            blocks = [it for it in layers if hasattr(it, "self_attn") and hasattr(it.mlp, "experts") == has_experts][:1]
        self.names = NEMOTRON if kind == "nemotron_h" else QWEN if "qwen" in kind else DEEPSEEK
        self.starts = [f"model.layers.{len(layers) + n}." if self.names is DEEPSEEK else "mtp." for n in range(count)]
        self.predictors = nn.ModuleList(Predictor(model, blocks) for _ in range(count))
        generator = torch.Generator().manual_seed(1)
        with torch.no_grad():
            for name, weight in self.predictors.named_parameters():
                weight.normal_(float(weight.ndim == 1 and "bias" not in name), 0.15, generator=generator)
        self._save(folder, count)

    def tensors(self, value):
        """`value` of each of the predictors' tensors, with the experts one by one."""
        found = {}
        for start, predictor in zip(self.starts, self.predictors, strict=True):
            for name, tensor in predictor.state_dict(keep_vars=True).items():
                part = next(it for it in self.names if name.startswith(it))
                name, tensor = start + (self.names[part] + name.removeprefix(part)).lstrip("."), value(tensor)
                module, _, last = name.rpartition(".")
                if tensor.ndim < 3:
                    found[name] = tensor
                    continue
                parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
                for expert, matrices in enumerate(tensor):
                    for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                        found[f"{module}.{expert}.{part}.weight"] = matrix
        return found

    def _save(self, folder, count):
        tensors = safetensors.torch.load_file(folder / "model.safetensors") | self.tensors(torch.Tensor.detach)
        for start in self.starts if self.names is DEEPSEEK else ():
            tensors[f"{start}embed_tokens.weight"] = self.model.get_input_embeddings().weight.detach()
            tensors[f"{start}shared_head.head.weight"] = self.model.lm_head.weight.detach()
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        settings = json.loads((folder / "config.json").read_text())
        settings |= {} if self.names is QWEN else {"num_nextn_predict_layers": count}
        (folder / "config.json").write_text(json.dumps(settings))

    def losses(self, batch):
        """The mean cross-entropy at each depth, from 0. Each document runs by itself."""
        sums, counts = [0.0] * (1 + len(self.predictors)), [0] * (1 + len(self.predictors))
        for row, segments in enumerate(batch["segments"]):
            for document in set(segments) - {0}:
                ids, targets = (torch.tensor(batch[key][row, segments == document]) for key in ("inputs", "targets"))
                state = self.model.model(ids[None], use_cache=False).last_hidden_state
                for depth in range(min(len(sums), len(ids))):
                    if depth:
                        state = self.predictors[depth - 1](self.model.model, state[:, :-1], ids[None, depth:])
                    logits, wanted = self.model.lm_head(state)[0], targets[depth:].long()
                    each = nn.functional.cross_entropy(logits, wanted, reduction="none")
                    if "token_weights" in batch:
                        each = each * torch.tensor(batch["token_weights"][row, segments == document][depth:])
                    sums[depth] += each.sum().double()
                    counts[depth] += int((wanted >= 0).sum())
        return [total / count for total, count in zip(sums, counts, strict=True)]
