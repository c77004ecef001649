PYTHON ?= python3
TORCH ?= 2.13.0
CUDA_TORCH ?= 2.16.0
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
BIN = $(abspath $(VENV))/bin
PYTEST = $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal
ORACLE = $(CUDA_VENV)/bin/python -m null_driver $(CUDA_VENV)/bin/python -m oracle

.PHONY: demo lint test test-all test-recipes test-cuda cuda-rules test-torch test-gpu bench

demo: $(VENV)/installed
	test -d build/my_experiment || $(BIN)/cookiecutter . --no-input --output-dir build
	cd build/my_experiment && PYTHONPATH=src $(BIN)/python -m my_experiment train

# The generated project's code is linted and typed as rendered, in tests/template/test_template.py.
lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint
	$(PYTEST) -m "not exhaustive"

test-all: lint test-recipes test-cuda
	$(PYTEST) --ignore=tests/template/test_recipe_pages.py --ignore=tests/cuda

# The recipes' packages need torchvision, and with it a torch of their own.
test-recipes: .venv-recipes/installed
	.venv-recipes/bin/python -m pytest --numprocesses=2 tests/template/test_recipe_pages.py \
		tests/commands/test_loggers.py tests/devicesafe/checker/test_published_models.py \
		tests/devicesafe/watching/test_rehearsal.py::test_a_librarys_training_gets_no_error \
		tests/devicesafe/watching/test_real_size.py tests/devicesafe/comparing

# torch's CUDA build on the null driver. It needs gcc, and no GPU.
test-cuda: $(CUDA_VENV)/torch-$(CUDA_TORCH)
	REQUIRE_NULL_DRIVER=1 $(CUDA_VENV)/bin/python -m pytest --numprocesses=2 --dist=worksteal \
		tests/cuda $(ARGS)

# make test-torch TORCH=2.15.0, or TORCH=newest
test-torch: $(VENV)/installed
	$(BIN)/uv venv --allow-existing --seed --python $(BIN)/python .venv-$(TORCH)
	echo $(if $(filter newest,$(TORCH)),torch,torch==$(TORCH)) > .venv-$(TORCH)/torch.txt
	$(BIN)/uv pip install --python .venv-$(TORCH) --upgrade -r requirements-dev.txt \
		--overrides .venv-$(TORCH)/torch.txt
	.venv-$(TORCH)/bin/python -m pytest --numprocesses=2 --dist=worksteal --ignore=tests/cuda $(ARGS)

# What only a real GPU can show, in under ten minutes. It fails where there is none.
test-gpu: $(CUDA_VENV)/torch-$(CUDA_TORCH)
	REQUIRE_GPU=1 $(CUDA_VENV)/bin/python -m pytest --numprocesses=4 -rA \
		tests/devicesafe/simulator/test_real_gpu.py tests/training/test_training_on_a_real_gpu.py
	$(CUDA_VENV)/bin/python -m benchmarks gpu

# Regenerates the simulator's tables, and the verdicts that `make test` compares it with.
cuda-rules: export PYTHONPATH = tests/support
cuda-rules: $(CUDA_VENV)/torch-$(CUDA_TORCH)
	$(ORACLE) rules src/devicesafe/simulator/ops/cuda_rules.json
	$(ORACLE) record tests/cuda/verdicts.json.xz

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv-recipes/installed: pyproject.toml requirements-dev.txt requirements-recipes.txt
	test -x .venv-recipes/bin/pip || $(PYTHON) -m venv .venv-recipes
	.venv-recipes/bin/pip install --quiet -r requirements-recipes.txt
	touch $@

$(CUDA_VENV)/torch-$(CUDA_TORCH): pyproject.toml requirements-dev.txt
	test -x $(CUDA_VENV)/bin/pip || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet torch==$(CUDA_TORCH) -r requirements-dev.txt
	rm -f $(CUDA_VENV)/torch-*
	touch $@
