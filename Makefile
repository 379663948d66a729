PYTHON ?= python3
# With VENV= the targets use the active environment as it is, and install nothing.
VENV ?= .venv
BIN = $(if $(VENV),$(VENV)/bin/)
READY = $(if $(VENV),$(VENV)/.installed)

.PHONY: install demo test test-cluster check format generated peers benchmark gpu-check

install: $(READY)

# torch goes first, so that no other package's range picks a release for it.
$(VENV)/.installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)pip install --quiet -c constraints.txt torch
	$(BIN)pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)zerolora demo

test: $(READY)
	$(BIN)python -m pytest -q --ignore tests/cluster

# As root, with the Debian packages that .ci/run installs.
test-cluster: $(READY)
	$(BIN)python -m pytest -q tests/cluster

check: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy
	$(BIN)lint-imports

format: $(READY)
	$(BIN)ruff check --fix .
	$(BIN)ruff format .

generated: $(READY)
	$(BIN)python -m launcher.plan.examples ds_configs
	$(BIN)python -m launcher.spec.reference docs/spec.md

peers: .peers/trl/.installed .peers/unsloth/.installed

.peers/%/.installed: benchmarks/%.txt
	$(PYTHON) -m venv .peers/$*
	.peers/$*/bin/pip install --quiet torch==2.13.0
	.peers/$*/bin/pip install --quiet torch==2.13.0 -r $<
	$(if $(filter unsloth,$*),.peers/$*/bin/pip install --quiet --no-deps unsloth==2026.10.9 unsloth_zoo==2026.12.13)
	touch $@

benchmark: $(READY) peers
	$(BIN)python -m benchmarks.compare $(if $(DATA),--data '$(DATA)') $(ARGS)

gpu-check: $(READY)
	$(BIN)python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "gpu-check needs a CUDA device")'
	$(BIN)python -m pytest -q --ignore tests/cluster -m gpu
	HF_HUB_OFFLINE=1 $(BIN)python -m benchmarks.compare --model 1.5B --steps 6 --repeats 1 --seconds 240 \
		--also train.compile=graphs $(ARGS)
