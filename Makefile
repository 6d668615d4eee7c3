PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A strict editable install links each file, so it is redone whenever the list of files changes.
SOURCES := $(shell find trainer strategies conf examples -type f \( -name '*.py' -o -name '*.yaml' \) | sort | cksum | cut -d' ' -f1)
INSTALLED := $(VENV)/.installed-$(SOURCES)

# Tests start many Python processes, and each would compile every source file again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
COPY := $(CURDIR)/build/gpu
ON_GPU := PYTHONPATH="$(COPY)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

.PHONY: run test test-large test-processes test-quick test-backend test-simulated test-slurm test-extras test-gpu test-libraries test-oldest lint bench bench-gpu gpu-copy install clean

run: install
	$(BIN)/instep fit strategy=ddp trainer.accelerator=cpu trainer.devices=2

test: install
	$(PYTEST) --ignore tests/large --ignore tests/processes

# Meshes, sharded checkpoints and models that are built empty. Many of these start four ranks or more.
test-large: install
	$(PYTEST) tests/large

# These start fresh interpreters, or wait for a time limit.
test-processes: install
	$(PYTEST) tests/processes

test-quick: install
	$(PYTEST) tests/unit tests/released

# The parity tests again, with every sum through gloo, as a GPU's goes through NCCL.
test-backend: install
	INSTEP_SHARED_MEMORY=0 $(PYTEST) tests/parity tests/ordinary

# The GPU tests, on the simulated accelerator.
test-simulated: install
	$(BIN)/pytest -m simulated tests/devices

# A real SLURM, on two nodes in network namespaces. It needs root, and Debian's slurm-wlm and iproute2.
test-slurm: install
	$(BIN)/pytest -m slurm tests/slurm

# These two install nothing. They run a copy of this checkout in the environment that PYTHON belongs to.
test-gpu: gpu-copy
	$(ON_GPU) -m pytest -q --tb=short -m gpu -p no:cacheprovider --numprocesses auto --maxprocesses 4 \
		--session-timeout 400 tests/devices

bench-gpu: gpu-copy
	$(ON_GPU) benchmarks/gpu.py

gpu-copy:
	rm -rf "$(COPY)"
	mkdir -p "$(COPY)"
	cp -r trainer "$(COPY)/instep"
	cp -r strategies conf examples "$(COPY)/instep"
	$(ON_GPU) tests/devices/environment.py

# The oldest Lightning that pyproject.toml admits, and a rich that its bar works with, in a folder first on the path.
test-oldest: install
	test -d $(VENV)/oldest/rich || $(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/oldest \
		lightning==2.4.0 pytorch-lightning==2.4.0 rich==13.9.4
	PYTHONPATH=$(abspath $(VENV)/oldest) $(PYTEST) -m contract

# These stay out of the environment too: with transformers there, every import of Lightning would take longer.
test-extras: install $(VENV)/extras/.requirements
	PYTHONPATH=$(abspath $(VENV)/extras) HF_HUB_OFFLINE=1 $(PYTEST) -m extras tests/extras

$(VENV)/extras/.requirements: tests/extras/requirements.txt
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/extras -r $<
	touch $@

# Ten libraries that are built on Lightning. They take some gigabytes, in an environment of their own.
test-libraries: install $(VENV)/libraries/.requirements
	$(VENV)/libraries/bin/pip install -q -c tests/libraries/requirements.txt --config-settings editable_mode=strict -e .
	$(PYTEST) -m libraries tests/libraries

$(VENV)/libraries/.requirements: tests/libraries/requirements.txt
	$(PYTHON) -m venv $(VENV)/libraries
	$(VENV)/libraries/bin/pip install -q -r $<
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p instep

# The peers stay out of the environment: with transformers there, every import of Lightning would take longer.
bench: install
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/peers -r benchmarks/requirements.txt
	PYTHONPATH=$(abspath $(VENV)/peers) $(BIN)/python benchmarks/steps.py
	PYTHONPATH=$(abspath $(VENV)/peers) $(BIN)/python benchmarks/noise.py
	PYTHONPATH=$(abspath $(VENV)/peers) $(BIN)/python benchmarks/resume_gpt2.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/sharded_step.py
	$(BIN)/python benchmarks/host_memory.py
	$(BIN)/python benchmarks/plan_accuracy.py
	PYTHONPATH=$(abspath $(VENV)/peers) $(BIN)/python benchmarks/plan_large.py
	$(BIN)/python benchmarks/watchdog_scale.py
	$(BIN)/python benchmarks/rank_counts.py

install: $(INSTALLED)

$(VENV)/.requirements: requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements.txt
	touch $@

$(INSTALLED): $(VENV)/.requirements pyproject.toml
	rm -f $(VENV)/.installed-*
	$(BIN)/pip install -q --no-deps --no-build-isolation --config-settings editable_mode=strict -e .
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
