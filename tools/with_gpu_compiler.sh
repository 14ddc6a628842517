#!/usr/bin/env bash
# usage: tools/with_gpu_compiler.sh JAX_VERSION|newest PYTHON_ARGS...
# Runs Python with XLA's GPU compiler, in an environment of its own: PyTorch's CUDA libraries would clash with JAX's.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$1 venv=.venv-gpu-$1
shift
if [[ ! $venv/.installed -nt pyproject.toml ]]; then
    if [[ $version == newest ]]; then wanted=(--editable '.[tokamax]'); else wanted=("jax==$version"); fi
    uv venv --quiet --clear --python "$(python3 tools/pythons.py | tail -n 1)" "$venv"
    uv pip install --quiet --python "$venv" --editable '.[gpu-compiler]' "${wanted[@]}"
    touch "$venv/.installed"
fi
exec "$venv/bin/python" "$@"
