PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all test-slow test-torch test-oldest test-accelerator lint docs

# Options go in ARGS: make run ARGS="--data path/to/mnist --epochs 4"
run: .venv/has-examples
	$(BIN)/python examples/disjoint_mnist.py $(ARGS)

# Runs the tests with these markers on both back ends at once. The JAX run keeps its output back
# until the other has finished. Status 5 means that ARGS left that back end no test.
define on_both
@KERAS_BACKEND=jax $(BIN)/pytest -q -p no:cacheprovider -m "$(1) and not tensorflow_only" $(ARGS) >.venv/$@-jax.log 2>&1 & jax=$$!; \
echo "TensorFlow:"; KERAS_BACKEND=tensorflow $(BIN)/pytest -q -m "$(1) and not jax_only" $(ARGS); first=$$?; \
wait $$jax; second=$$?; echo "JAX:"; cat .venv/$@-jax.log; \
case "$$first $$second" in "0 0" | "0 5" | "5 0") ;; *) exit 1 ;; esac
endef

test: .venv/has-test
	$(call on_both,not slow)

# Examples, docs, packaging, deployment, and all else that starts a process or takes long.
test-slow: .venv/has-test
	$(call on_both,slow)

test-all:
	$(MAKE) test
	$(MAKE) test-slow
	$(MAKE) -j2 --output-sync test-torch test-oldest

# A short set on PyTorch, and on the oldest Keras and TensorFlow that the package declares.
test-torch: .venv/has-test
	$(BIN)/pip install --quiet torch==2.13.0
	KERAS_BACKEND=torch $(BIN)/pytest -q -p no:cacheprovider -m short $(ARGS)

# KerasHub asks for Keras 3.13, so Keras goes back to 3.12 afterwards.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable ".[plot]" "tensorflow==2.20.*" keras==3.13.2 \
		keras-hub==0.26.0 jax==0.7.2 pytest pandas scipy pillow absl-py
	.venv-oldest/bin/pip install --quiet --no-deps keras==3.12.0
	KERAS_BACKEND=tensorflow .venv-oldest/bin/pytest -q -p no:cacheprovider -m short $(ARGS)
	KERAS_BACKEND=jax .venv-oldest/bin/pytest -q -p no:cacheprovider -m short tests/project/test_docs.py

# On whatever GPU or TPU the Keras of PYTHON finds. That needs pytest and the `benchmarks` extra.
test-accelerator:
	$(PYTHON) -m pytest -q -m short $(ARGS)
	$(PYTHON) -m benchmarks ratios --rounds 9

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The site, in build/site. Any warning fails it, such as a link that leads nowhere.
docs: .venv/has-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/site

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
