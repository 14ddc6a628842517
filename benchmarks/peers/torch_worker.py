"""transformers' model on PyTorch: eager or compiled; alone, under DDP or under FSDP2."""

import os

import protocol
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

job = protocol.Job()
train, settings = job.config["train"], job.config["optimizer"]
device = "cuda" if job.platform == "gpu" else "cpu"
low_precision = train["precision"] != "fp32"


def flash_attention(module, q, k, v, mask, scaling=None, **_):
    # transformers' own builds a dense mask when compiled, which rules out the flash kernel and its block skipping.
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


class Loss(torch.nn.Module):
    """The model with its loss, so that the compiler can fuse across the two."""

    def __init__(self):
        super().__init__()
        transformers.AttentionInterface.register("causal_only", flash_attention)
        self.decoder = transformers.AutoModelForCausalLM.from_pretrained(
            job.folder, dtype=torch.float32, attn_implementation="causal_only", use_cache=False
        )
        self.decoder.to(device).train()

    def forward(self, inputs, targets):
        with torch.autocast(device, torch.bfloat16, enabled=low_precision):
            logits = self.decoder(input_ids=inputs).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def distributed(model):
    dist.init_process_group("gloo", f"file://{job.options['meeting']}", rank=job.rank, world_size=job.processes)
    if job.options["parallel"] == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    mesh = init_device_mesh(device, (job.processes,))
    for layer in model.decoder.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def step(batch):
    inputs, targets = (
        torch.from_numpy(batch[key]).to(device, torch.long).chunk(job.processes)[job.rank].split(micro_batch)
        for key in ("inputs", "targets")
    )
    total = 0
    for part in zip(inputs, targets, strict=True):
        loss = model(*part) / len(inputs)
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip_norm"], foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return total  # The harness averages the ranks' losses.


def wait():
    if device == "cuda":
        torch.cuda.synchronize()


def matmul(n):
    x = torch.randn(n, n, device=device, dtype=torch.bfloat16 if low_precision else torch.float32)
    out = torch.empty_like(x)
    return lambda: (torch.mm(x, x, out=out), wait())


torch.set_num_threads(len(os.sched_getaffinity(0)))
torch.set_flush_denormal(True)  # As XLA does.
micro_batch = train["micro_batch"] or train["global_batch"]
model = distributed(Loss()) if job.processes > 1 else Loss()
optimizer = torch.optim.AdamW(
    [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": settings["weight_decay"]},
        {"params": [p for p in model.parameters() if p.ndim != 2], "weight_decay": 0.0},
    ],
    lr=settings["lr"],
    betas=(settings["b1"], settings["b2"]),
    eps=settings["eps"],
    fused=True,
)
if job.options.get("compile"):
    model = torch.compile(model, dynamic=False)
version = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
protocol.serve(job, step, wait, {"version": version}, matmul)
if job.processes > 1:
    dist.destroy_process_group()
