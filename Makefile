PYTHON ?= python3
VENV ?= .venv
DEMO ?= arithmetic
BIN := $(VENV)/bin
PEER := .venv-trl
VLLM := .venv-vllm
WORKERS := -n auto --maxprocesses 4 --dist worksteal
# Tests that share one Ray stay together, and the others fill the gaps.
RAY_WORKERS := -n 2 --dist loadgroup
# The files that name a marker. The others take seconds to import, or need packages that vLLM's venv lacks.
marked = $(shell grep -rlw --include='test_*.py' 'mark\.$(1)' tests)
VLLM_TESTS = $(sort $(call marked,vllm) $(wildcard tests/rollout/test_vllm*.py))

.PHONY: install install-vllm demo test test-slow test-faults test-browser test-ray test-vllm test-extended test-install soak lint
.PHONY: bench bench-agents bench-buffers bench-episodes bench-plan bench-ranks bench-roles bench-rows bench-weights gpu-report

install: $(VENV)/.installed

$(VENV)/.installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	tests/install.sh $(VENV) -c constraints.txt -e ".[agents,dev,postgres,data-juicer,math,mcp,envs,nf4,openenv,ray,studio,triton,wandb]"
	touch $@

demo: install
	$(BIN)/python demos/$(DEMO).py $(ARGS)

test: install
	$(BIN)/pytest -q $(WORKERS) -m "not (browser or extended or faults or ray or slow or vllm)" $(ARGS)

test-slow: install
	$(BIN)/pytest -q $(WORKERS) -m "(faults or slow) and not (browser or extended or ray or vllm)" $(ARGS)

test-faults: install
	$(BIN)/pytest -q $(WORKERS) -m "faults and not (browser or extended or ray or vllm)" $(ARGS)

# Chromium and Jupyter kernels.
test-browser: install
	$(BIN)/pytest -q -m "browser and not (extended or ray or vllm)" $(sort $(call marked,browser)) $(ARGS)

test-ray: install
	$(BIN)/pytest -q $(RAY_WORKERS) -m "ray and not (extended or vllm)" $(ARGS)

install-vllm: $(VLLM)/.installed

$(VLLM)/.installed: setup.py constraints.txt tests/install_vllm.sh
	$(PYTHON) -m venv $(VLLM)
	tests/install_vllm.sh $(VLLM)
	touch $@

test-vllm: install-vllm
	$(VLLM)/bin/pytest -q -m "vllm and not extended" $(VLLM_TESTS) $(ARGS)

# pytest's status is 5 where a part has no test, as with ARGS="-k name".
test-extended: install install-vllm
	$(BIN)/pytest -q $(WORKERS) -m "extended and not (ray or vllm)" $(ARGS) || [ $$? = 5 ]
	$(BIN)/pytest -q $(RAY_WORKERS) -m "extended and ray and not vllm" $(ARGS) || [ $$? = 5 ]
	$(VLLM)/bin/pytest -q -m "extended and vllm" $(VLLM_TESTS) $(ARGS) || [ $$? = 5 ]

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

bench-plan: install
	$(BIN)/python benchmarks/plan_accuracy.py $(ARGS)

bench-ranks: install
	$(BIN)/python benchmarks/rank_memory.py $(ARGS)

bench-roles: install
	$(BIN)/python benchmarks/roles.py $(ARGS)

bench-rows: install
	$(BIN)/python benchmarks/rows.py $(ARGS)

bench-weights: install-vllm
	$(VLLM)/bin/python -m benchmarks.weight_updates $(ARGS)

soak: install
	$(BIN)/python tests/soak.py $(ARGS)
