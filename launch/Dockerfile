# From the repository's root: docker build -f launch/Dockerfile -t jaxtrain:0.1.0 .
# CUDA comes with JAX's wheels; the host supplies only the driver (docker run --gpus all).
FROM python:3.12-slim

# NCCL reaches InfiniBand and RoCE through libibverbs, and falls back to TCP without it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# For CUDA 13: --build-arg EXTRAS=cuda13,parquet,wandb
ARG EXTRAS=cuda,parquet,wandb
COPY pyproject.toml README.md LICENSE /src/
COPY jaxtrain /src/jaxtrain
COPY launch/local.sh launch/supervise.sh /launch/
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src

ENV PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /workspace
# No shell stands between, so SIGTERM reaches jaxtrain, which saves and exits.
ENTRYPOINT ["jaxtrain"]
CMD ["--help"]
