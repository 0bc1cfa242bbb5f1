PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

# Options go in ARGS: make run ARGS="--data path/to/mnist --seeds 5"
run: .venv/has-examples
	$(BIN)/python examples/disjoint_mnist.py $(ARGS)

# Both backends at once. The JAX run keeps its output back until the other has finished.
test: .venv/has-test
	@KERAS_BACKEND=jax $(BIN)/pytest -q -p no:cacheprovider -m "not tensorflow_only" $(ARGS) >.venv/jax.log 2>&1 & jax=$$!; \
	echo "TensorFlow:"; KERAS_BACKEND=tensorflow $(BIN)/pytest -q -m "not jax_only" $(ARGS); first=$$?; \
	wait $$jax; second=$$?; echo "JAX:"; cat .venv/jax.log; \
	[ $$first -eq 0 ] && [ $$second -eq 0 ]

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
