PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-cluster test-engines test-lowest test-peers lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/sweepwright run quickstart

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# In namespaces of its own: it can reach nothing outside, and all that it starts ends with it.
test-cluster: install
	unshare $(if $(filter 0,$(shell id -u)),,--map-root-user) --net --pid --fork --kill-child --mount-proc \
		sh -c '$(BIN)/python -m pytest -o addopts="--import-mode=importlib -ra" tests/cluster & wait $$!'

# Asks llama.cpp and Ollama, which must be on the PATH. They too can reach nothing outside.
test-engines: install
	unshare $(if $(filter 0,$(shell id -u)),,--map-root-user) --net --pid --fork --kill-child --mount-proc \
		sh -c 'ip link set lo up && $(BIN)/python -m pytest -o addopts="--import-mode=importlib -ra" tests/engines & wait $$!'

# Compares an exported config and the preference losses with the real TRL.
test-peers: .venv/bench-peers/installed
	$(BIN)/python -m pytest -o addopts="--import-mode=importlib -rP" tests/peers

# The GPU check on the CPU, a small sweep and its exports, on the oldest libraries that are supported.
test-lowest: .venv/lowest/installed
	.venv/lowest/bin/python -m pytest --numprocesses 2 -o addopts="--import-mode=importlib -ra" \
		tests/lowest tests/test_private_apis.py tests/trainables/test_attention.py

.venv/lowest/installed: pyproject.toml constraints-lowest.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile --constraint constraints-lowest.txt --editable . pytest pytest-xdist
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: bench
bench: .venv/bench-peers/installed
	$(if $(DATA),,$(error Name the folder that holds alpaca/, banking77/, gretel_sql/ and preferences/: make bench DATA=folder))
	$(BIN)/python -m benchmarks.side_by_side "$(DATA)" $(ARGS)
	$(BIN)/python -m benchmarks.side_by_side.to_verdict "$(DATA)"
	$(BIN)/python -m benchmarks.labels "$(DATA)/banking77/train.csv"
	$(BIN)/python -m benchmarks.wide "$(DATA)"

# The sampler, the priors, pruning and the proxy, on the published searches that benchmarks/README.md lists.
.PHONY: bench-searches
bench: bench-searches
bench-searches: install
	$(if $(wildcard $(DATA)/searches),\
		$(BIN)/python -m benchmarks.searches.replay "$(DATA)/searches" \
			&& $(BIN)/python -m benchmarks.searches.priors "$(DATA)/searches" \
			&& $(BIN)/python -m benchmarks.searches.decisive "$(DATA)/searches" \
			&& $(BIN)/python -m benchmarks.pruning "$(DATA)" \
			&& $(BIN)/python -m benchmarks.searches.to_result "$(DATA)" \
			&& $(BIN)/python -m benchmarks.proxy "$(DATA)",\
		@echo "The published searches are not replayed: DATA has no searches/.")

.PHONY: bench-kills
bench-kills: install
	$(BIN)/python -m benchmarks.kills "$$(mktemp -d)/kills" $(ARGS)

.venv/bench-peers/installed: benchmarks/requirements.txt | .venv/installed
	$(BIN)/python -m pip install --no-deps --upgrade --target $(@D) --requirement $<
	touch $@
