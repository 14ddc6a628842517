"""Install a peer into a virtual environment of its own, in jaxtrain's cache folder.

python -m benchmarks.peers.environments maxtext [--python python3.12]
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from jaxtrain.files.paths import cache_folder

PACKAGES = {
    "maxtext": ["maxtext==0.2.7"],
    "maxtext-cuda": ["maxtext==0.2.7"],
    "torch-cuda": ["torch>=2.13", "transformers>=5"],
}
# MaxText lists its requirements only under extras. Its `cuda12` extra, less these, runs on CPU.
NEEDS_A_GPU = re.compile(r"nvidia|cuda|transformer-engine|pynvml|apache-tvm")
NEWEST_JAX = "jax<=0.12.1"  # Flax does not import beside 0.12.2.
LIST_REQUIREMENTS = "import importlib.metadata as m; print(*m.requires('maxtext'), sep='\\n')"


def python_of(peer: str) -> Path | None:
    """The interpreter of a peer's environment, if its installation finished."""
    folder = cache_folder() / "peers" / peer
    return folder / "bin" / "python" if (folder / "installed").exists() else None


def install(peer: str, base_python: str) -> Path:
    folder = cache_folder() / "peers" / peer
    python = folder / "bin" / "python"
    subprocess.run([base_python, "-m", "venv", folder], check=True)
    uv = shutil.which("uv")
    pip = [uv, "pip", "install", "--compile-bytecode", "--python", python] if uv else [python, "-m", "pip", "install"]
    subprocess.run([*pip, *PACKAGES[peer]], check=True)
    if peer.startswith("maxtext"):
        listed = subprocess.check_output([python, "-c", LIST_REQUIREMENTS], text=True).splitlines()
        wanted = [line.partition(";")[0] for line in listed if re.search(r"extra == .cuda12.", line)]
        subprocess.run([*pip, NEWEST_JAX, *(name for name in wanted if not NEEDS_A_GPU.search(name))], check=True)
    if peer == "maxtext-cuda":  # XLA's GPU compiler, and jaxtrain to play what it makes.
        subprocess.run([*pip, "--editable", f"{Path(__file__).parents[2]}[cuda]"], check=True)
    (folder / "installed").touch()
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=PACKAGES)
    parser.add_argument("--python", help="the interpreter to build on (MaxText needs 3.12)")
    parser.add_argument("--run", nargs=argparse.REMAINDER, metavar="ARG", help="then run its Python with these")
    args = parser.parse_args()
    base_python = args.python or (shutil.which("python3.12") if "maxtext" in args.peer else sys.executable)
    if not base_python:
        parser.error("MaxText needs Python 3.12, and python3.12 is not on PATH. Name one with --python.")
    python = python_of(args.peer) or install(args.peer, base_python)
    print(f"{args.peer} is installed: {python}", flush=True)
    return subprocess.run([python, *args.run], check=False).returncode if args.run else 0


if __name__ == "__main__":
    sys.exit(main())
