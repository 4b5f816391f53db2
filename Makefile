# Every target sets up what it needs. VENV, PYTHON_VERSION and PINS choose the environment.
# PYTHON is any interpreter. It only installs uv, which finds or downloads PYTHON_VERSION.
PYTHON ?= python3
PYTHON_VERSION ?= $(shell cat .python-version)
VENV ?= .venv
PINS ?=
OUTPUT_DIRECTORY ?= out
BIN = $(VENV)/bin
UV = $(CURDIR)/.venv-uv/bin/uv
# Idle OpenMP threads must sleep, or the workers would spin against each other.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
# PyTorch requests huge pages, and malloc never returns freed memory to the system.
WARM_MEMORY = THP_MEM_ALLOC_ENABLE=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184

.PHONY: demo test test-simulator test-wheel smoke-test test-architectures lint \
	bench bench-lm-heads bench-patched-model bench-launch-overhead download-wheels

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(PYTEST) --ignore tests/bench/test_gpu_script.py $(ARGS)

test-simulator: $(VENV)/.test
	$(PYTEST) -m triton --simulator fma_contraction $(ARGS)

# Installs the wheel on the newest Python, outside the checkout, and runs the demo there.
test-wheel: | $(UV)
	directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && cd "$$directory" && \
		$(UV) build --quiet --wheel --out-dir . $(CURDIR) && \
		$(UV) venv --quiet --python 3.15 && \
		$(UV) pip install --quiet "$$(echo *.whl)[examples]" && \
		cp $(CURDIR)/examples/demo.py . && .venv/bin/python demo.py | tee demo.log && \
		grep -qE 'accuracy: 9[5-9]\.[0-9]% with fused_softmax' demo.log && grep -q '128, 128)' demo.log

smoke-test: $(VENV)/.test
	$(PYTEST) tests/bench/test_gpu_script.py

test-architectures: $(VENV)/.test
	HF_HUB_OFFLINE=1 $(BIN)/python tests/huggingface/sweep.py $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/pytest -q bench/scripts --benchmark-quiet --results=$(OUTPUT_DIRECTORY)/main.jsonl $(ARGS)
	$(WARM_MEMORY) $(BIN)/pytest -q bench/scripts --benchmark-quiet --results=$(OUTPUT_DIRECTORY)/warm.jsonl
	$(BIN)/python -m bench.scripts.report $(OUTPUT_DIRECTORY)

bench-lm-heads: $(VENV)/.bench
	$(BIN)/python -m bench.scripts.lm_heads $(ARGS)

bench-patched-model: $(VENV)/.bench
	$(BIN)/python -m bench.scripts.patched_model $(ARGS)

bench-launch-overhead: $(VENV)/.bench
	CUDA_VISIBLE_DEVICES= PYTHONPATH=tests $(BIN)/python -m bench.scripts.launch_overhead

# The third-party baselines, for bench/gpu.sh on a machine with no network.
# Together with the working tree they must fit in 64 MiB.
download-wheels: $(VENV)/pyvenv.cfg
	rm -rf .whl
	$(BIN)/pip download --no-deps --only-binary=:all: --python-version 3.12 -d .whl \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -r bench/third_party.txt
	bytes=$$(git ls-files -z --cached --others --exclude-standard | xargs -0 cat .whl/* | wc -c); \
		echo "Wheels and tree: $$bytes of $$((64 << 20)) bytes"; test $$bytes -lt $$((64 << 20))

# From the root directory, where pyenv does not see .python-version, whose version it may lack.
$(UV):
	cd / && $(PYTHON) -m venv $(CURDIR)/.venv-uv
	.venv-uv/bin/pip install --quiet uv

$(VENV)/pyvenv.cfg: .python-version | $(UV)
	PYENV_VERSION=$(PYTHON_VERSION) $(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) $(VENV)

$(VENV)/.%: pyproject.toml $(VENV)/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$*]' $(PINS)
	touch $@
