PYTHON ?= python3
BIN := .venv/bin
DEMO_DIR ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)

# The tests with the given marks. Where there is no GPU, those that need one get a simulated one.
define pytest
$(BIN)/pytest -n 2 --dist worksteal --ignore tests/gpu -m '$(1)'
UNITER_SIMULATED_GPU=$$($(BIN)/python -c 'import torch; print(int(not torch.cuda.is_available()))') \
	$(BIN)/pytest -n 2 --dist worksteal tests/gpu -m '$(1)'
endef

.PHONY: install demo test quick test-long benchmarks lint horovod triton img2dataset gpu-check

install: .venv/installed

demo: .venv/installed
	$(BIN)/uniter demo --output_dir $(DEMO_DIR)

# The tests start hundreds of processes, which may be forbidden to cache bytecode themselves.
test: lint horovod triton img2dataset
	$(BIN)/python -m compileall -q uniter uniter_data model
	$(call pytest,not long)

quick: lint
	$(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/gpu -m 'not long and not slow'

benchmarks: .venv/dev-installed horovod
	$(BIN)/python -m benchmarks $(BENCHMARKS)

test-long: horovod triton
	$(call pytest,long)

# mypy finds `model/` and `config/` under their installed names through these links.
lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/mypy
	ln -sfn ../../model build/mypy/uniter_model
	ln -sfn ../../config build/mypy/uniter_config
	MYPYPATH=build/mypy $(BIN)/mypy -p uniter -p uniter_data -p uniter_model -p benchmarks

# Status 3 means no compiler: the Horovod tests then skip, which CI does not allow.
horovod: .venv/dev-installed
	PYTHON=$(BIN)/python scripts/install_horovod.sh || { [ $$? = 3 ] && [ -z "$$CI" ]; }

# A CUDA build of torch brings the Triton that it pins, so no extra may name one.
triton: .venv/dev-installed
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet 'triton==3.9.*'

# The tests run the real one, whose pins would not suit our environment.
img2dataset: build/img2dataset/bin/img2dataset
build/img2dataset/bin/img2dataset:
	$(PYTHON) -m venv build/img2dataset
	build/img2dataset/bin/pip install --quiet img2dataset==1.47.0

# With GPU_PYTHON=python it checks an environment of your own, such as the Docker image's.
gpu-check: $(if $(GPU_PYTHON),,triton)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(GPU_CHECK_FLAGS)

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
