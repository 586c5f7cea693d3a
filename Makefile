PYTHON ?= python3
VENV ?= .venv
DEMO ?= arithmetic
BIN := $(VENV)/bin
PEER := .venv-trl
VLLM := .venv-vllm

.PHONY: install install-vllm demo test test-slow test-faults test-browser test-ray test-vllm test-install soak lint bench bench-agents bench-buffers bench-episodes bench-roles gpu-report

install: $(VENV)/.installed

$(VENV)/.installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	tests/install.sh $(VENV) -c constraints.txt -e ".[agents,dev,postgres,data-juicer,math,mcp,envs,nf4,openenv,ray,studio,triton,wandb]"
	touch $@

demo: install
	$(BIN)/python demos/$(DEMO).py $(ARGS)

test: install
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not (browser or faults or ray or slow or vllm)" $(ARGS)

test-slow: install
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "faults or slow" $(ARGS)

test-faults: install
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m faults $(ARGS)

# Chromium and Jupyter kernels.
test-browser: install
	$(BIN)/pytest -q -m "browser and not (ray or vllm)" $(ARGS)

# Tests that share one Ray stay together, and the others fill the gaps.
test-ray: install
	$(BIN)/pytest -q -n 2 --dist loadgroup -m ray $(ARGS)

install-vllm: $(VLLM)/.installed

$(VLLM)/.installed: setup.py constraints.txt tests/install_vllm.sh
	$(PYTHON) -m venv $(VLLM)
	tests/install_vllm.sh $(VLLM)
	touch $@

test-vllm: install-vllm
	$(VLLM)/bin/pytest -q -m vllm tests/rollout/test_engine.py tests/rollout/test_vllm*.py $(ARGS)

# Downloads a model and, for each Python, torch.
test-install: install
	VENV="$(abspath $(VENV))" tests/install_check.sh

# mypy and import-linter cannot follow package_dir, so they read a tree of links in the installed layout.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/tree && mkdir -p build/tree/ding_llm
	cp -Rs "$(CURDIR)"/ding_llm/* "$(CURDIR)/middleware" "$(CURDIR)/policies" build/tree/ding_llm
	cd build/tree && "$(abspath $(BIN))/mypy" --config-file ../../pyproject.toml --cache-dir ../mypy -p ding_llm
	cd build/tree && "$(abspath $(BIN))/lint-imports" ../../pyproject.toml --no-cache

$(PEER)/.installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet -r $<
	touch $@

bench: install install-vllm $(PEER)/.installed
	$(BIN)/python benchmarks/main.py --peer-python $(PEER)/bin/python --vllm-python $(VLLM)/bin/python $(ARGS)

# TRL with vLLM takes part if `make install-vllm` has been run.
gpu-report: install
	$(BIN)/python -m benchmarks.gpu.report --vllm-python $(VLLM)/bin/python $(ARGS)

bench-agents: install
	$(BIN)/python benchmarks/agent_endpoint.py $(ARGS)

bench-buffers: install
	$(BIN)/python benchmarks/buffers.py $(ARGS)

bench-episodes: install
	$(BIN)/python benchmarks/episodes.py $(ARGS)

bench-roles: install
	$(BIN)/python benchmarks/roles.py $(ARGS)

soak: install
	$(BIN)/python tests/soak.py $(ARGS)
