# Each target sets up its own environment in $(VENV), with a tested set of versions. It needs Python 3.11 or newer.
VENV ?= .venv
ifndef PYTHON
  # 3.11 comes last, as its JAX is too old for Pallas.
  NEWER := python3 python3.12 python3.13 $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[23].*/bin/python)
  PYTHON := $(or $(wildcard $(VENV)/bin/python),$(shell for python in $(NEWER); do \
    $$python -c 'import ensurepip, sys; assert sys.version_info >= (3, 12); print(sys.executable)' 2>/dev/null && break; \
    done),python3)
endif
VERSIONS := .ci/versions/$(shell $(or $(wildcard $(VENV)/bin/python),$(PYTHON)) -c 'import sys; print("newest" if sys.version_info >= (3, 12) else "oldest")').txt
INSTALL := $(VENV)/bin/python -m pip install -q -c $(VERSIONS)
WORKERS ?= 2
PYTEST := $(VENV)/bin/python -m pytest -q -n $(WORKERS) --dist worksteal
# Tests start many processes, which would each compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
ifeq ($(DRIVER),)
  HARDWARE := cost
  # The GPU compiler's plugin would otherwise complain that it finds no GPU.
  export JAX_PLATFORMS ?= cpu
else
  HARDWARE := $(shell [ $(DRIVER) -ge 580 ] && echo cuda13,cost || echo cuda12)
endif
INSTALLED := $(VENV)/installed-$(HARDWARE)

.PHONY: bench test test-slow test-long lint wheels

bench: $(INSTALLED)
	$(VENV)/bin/python -m fusednorm.bench
ifeq ($(DRIVER)$(shell uname),Linux)
	$(VENV)/bin/python -m fusednorm.bench cost --short
endif

# Mosaic GPU compiles for one architecture in a process, so the real GPU gets a run of its own.
test: $(INSTALLED)
	JAX_PLATFORMS=cpu $(PYTEST)
ifneq ($(DRIVER),)
	JAX_PLATFORMS=cuda,cpu $(PYTEST) -k 'triton-gpu or pallas-gpu'
endif

test-slow: PART := not long
test-long: PART := long
test-slow test-long: $(INSTALLED)
	$(INSTALL) -e '.[examples]'
	JAX_PLATFORMS=cpu $(PYTEST) -m 'slow and $(PART)'
	$(VENV)/bin/python -m pip install -q --upgrade --no-deps --no-compile --target $(VENV)/others -r .ci/versions/others.txt
	JAX_PLATFORMS=cpu PYTHONPATH=$(VENV)/others $(PYTEST) -m 'others and $(PART)'

lint: $(INSTALLED)
	$(INSTALL) ruff mypy import-linter
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

# What .ci/gpu needs on a machine with JAX 0.11, Triton 3.6, Flax and pytest, but no network.
wheels:
	$(PYTHON) -m pip download -q --no-deps -d .whl --python-version 3.12 --only-binary :all: \
		jax-triton==0.3.1 absl-py pytest-xdist execnet pytest-timeout hypothesis sortedcontainers -r .ci/versions/alphafold.txt

$(INSTALLED): pyproject.toml setup.cfg $(VERSIONS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit(f"fusednorm needs Python 3.11 or newer, not {sys.version.split()[0]}. Run make with PYTHON=/path/to/one.")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --no-compile -e '.[test,$(HARDWARE)]'
ifeq ($(HARDWARE),cuda12)
	@# Mosaic GPU's reports need a disassembler, which JAX's CUDA 12 extra lacks and Triton brings.
	cd $(VENV)/lib/python3*/site-packages && ln -sf "$$PWD/triton/backends/nvidia/bin/nvdisasm" nvidia/cuda_nvcc/bin/
endif
	touch $@
