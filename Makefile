# Every target sets up what it needs in $(VENV). For another Python: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
# The extra that the GPU targets install: cuda or cuda13.
CUDA ?= cuda
TRL := trl~=1.21.0
LM_EVAL := lm-eval~=0.4.13

.PHONY: train test test-all test-quick test-user-flags lint format docs benchmark check-wheel try-lowest try-newest
.PHONY: gpu-check gpu-rehearse gpu-compile test-gpu-compiler planner-accuracy estimate-accuracy
.PHONY: test-clusters test-stores test-families test-trl test-lm-eval benchmark-grpo decoding-bytes
.PHONY: test-llama-cpp test-browser test-doctor test-kills test-released soak

train: $(VENV)/.installed
	$(BIN)/python -m jaxtrain.train $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

# `make test` takes a sample of the cases of some slow tests.
test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --all-cases $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

# The suite compiles without optimisation, to be quick. An empty XLA_FLAGS gives these layouts the compiler that users get.
test-user-flags: $(VENV)/.installed-test
	XLA_FLAGS= $(BIN)/python -m pytest -n 2 $(ARGS) \
	  tests/parallel/test_any_layout.py::test_the_cpu_compiler_keeps_the_copies_that_zero_3_needs \
	  tests/parallel/test_any_layout.py::test_all_five_axes_at_once \
	  'tests/parallel/test_zero.py::test_a_dp_that_divides_no_dimension[3]' \
	  tests/parallel/test_zero.py::test_zero_groups

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python -m jaxtrain.config.reference > docs/configuration.md

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.peers $(ARGS)

# These three make environments of their own: see CONTRIBUTING.md.
check-wheel: $(VENV)/.installed-tools
	PATH="$$PATH:$(abspath $(BIN))" tools/check_wheel.sh $(ARGS)

try-lowest try-newest: try-%: $(VENV)/.installed-tools
	$(BIN)/python tools/try_versions.py $* $(ARGS)

# Needs a GPU. With WHEELS=folder it needs no network: it takes $(PYTHON) as it is, and what that lacks from the folder.
ifdef WHEELS
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --wheels "$(WHEELS)" $(ARGS)
else
gpu-check: $(VENV)/.installed-$(CUDA) $(VENV)/.installed-tools
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)
endif

# All of gpu-check at tiny sizes on the CPU.
gpu-rehearse:
	benchmarks/gpu_check/rehearse.sh $(ARGS)

# These five need XLA's GPU compiler, a download of several GB, but no GPU.
WITH_GPU_COMPILER := PATH="$$PATH:$(abspath $(BIN))" tools/with_gpu_compiler.sh

# Every GPU config in configs/, with cuDNN itself. It takes about an hour for each JAX.
gpu-compile: $(VENV)/.installed-tools
	$(WITH_GPU_COMPILER) 0.11.2 -m benchmarks.gpu_compile $(ARGS)
	$(WITH_GPU_COMPILER) newest -m benchmarks.gpu_compile $(ARGS)

test-gpu-compiler: $(VENV)/.installed-tools
	$(WITH_GPU_COMPILER) newest -m pytest -n 2 tests/gpu_compiler $(ARGS)

# Compiles 50 layouts for H100s, in about 40 CPU-minutes.
planner-accuracy: $(VENV)/.installed-tools
	$(WITH_GPU_COMPILER) newest -m benchmarks.planner_accuracy $(ARGS)

decoding-bytes: $(VENV)/.installed-tools
	$(WITH_GPU_COMPILER) newest -m benchmarks.decoding_bytes $(ARGS)

# Plays steps of MaxText that others have timed through the estimator.
estimate-accuracy: $(VENV)/.installed-tools
	$(BIN)/python -m benchmarks.peers.environments maxtext-cuda --run -m benchmarks.timed_runs $(ARGS)

# Every published model type against transformers on six layouts, against PEFT, and in bf16 and FP8. CI takes fewer.
test-families: $(VENV)/.installed-dev
	JAXTRAIN_ALL_MESHES=1 $(BIN)/python -m pytest -n 2 --all-cases tests/families/test_published.py \
	  tests/families/test_adapters.py tests/families/test_precision.py tests/families/test_replies.py \
	  tests/families/test_degenerate.py tests/parallel/test_token_rows.py tests/test_untrained_tokens.py \
	  tests/families/test_predictors.py tests/sampling/test_sampler.py $(ARGS)

# Whole runs of GRPO and the preference losses beside TRL's trainers; and the time of a GRPO step beside TRL's.
test-trl: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet '$(TRL)'
	$(BIN)/python -m pytest tests/objectives/beside_trl.py $(ARGS)

# Task scores beside lm-eval's on the export. It downloads SmolLM2-135M.
test-lm-eval: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet '$(LM_EVAL)' accelerate
	$(BIN)/python -m pytest tests/studies/beside_lm_eval.py $(ARGS)

benchmark-grpo: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet '$(TRL)'
	$(BIN)/python -m benchmarks.grpo $(ARGS)

# All that earlier releases stored, and the programs of their docs and examples, which it takes from git.
test-released: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --all-cases tests/released/test_*.py tests/released/programs.py $(ARGS)

# Converts exports with llama.cpp, which LLAMA_CPP=folder names: see CONTRIBUTING.md.
test-llama-cpp: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet gguf sentencepiece
	LLAMA_CPP="$(LLAMA_CPP)" $(BIN)/python -m pytest tests/families/llama_cpp.py $(ARGS)

# Drives the notebooks in a JupyterLab on loopback, and the reports, in Chromium: see CONTRIBUTING.md.
test-browser: $(VENV)/.installed-dev $(VENV)/.installed-browser
	$(BIN)/python -m pytest tests/viz/live/reports.py tests/viz/live/notebooks.py $(ARGS)

# Needs root. Starts a Slurm cluster and an sshd on this machine's loopback: see CONTRIBUTING.md.
test-clusters: $(VENV)/.installed-dev
	JAXTRAIN_PYTHON=$(BIN)/python tests/launch/real_clusters.sh $(ARGS)

# Needs SeaweedFS's `weed`, which it starts on loopback: see CONTRIBUTING.md.
test-stores: $(VENV)/.installed-dev $(VENV)/.installed-s3
	JAXTRAIN_PYTHON=$(BIN)/python tests/storage/real_stores.sh $(ARGS)

# Every command that writes, killed at random points among other programs' files; and a job through six faults.
test-kills: $(VENV)/.installed-dev
	JAXTRAIN_KILL_DRAWS=20 $(BIN)/python -m pytest -n 2 --all-cases tests/storage/test_kills.py \
	  tests/launch/test_processes.py::test_a_job_survives_kills_freezes_and_signals $(ARGS)

# `doctor --full` on two CPU processes.
test-doctor: $(VENV)/.installed-test
	$(BIN)/python -m tests.launch.rehearse_doctor --cpu-devices 1 $(ARGS)

# One run through 50 random faults: see CONTRIBUTING.md.
soak: $(VENV)/.installed-test
	JAXTRAIN_PYTHON=$(BIN)/python tests/launch/soak.sh $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/.installed $(if $(filter dev,$*),$(VENV)/.installed-test $(VENV)/.installed-tools)
