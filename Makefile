PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# DeepSpeed's op builder and launcher look for ninja and python on PATH.
export PATH := $(BIN):$(PATH)

RANKS ?= 2
SOURCES = $(shell find setup.py fork gpu_check deepspeed examples benchmarks tests -name '*.py')

.PHONY: setup demo test test-install test-versions gpu-bundle gpu-check lint format

# Inside the tree, so that deleting build/ leads to a new install.
INSTALLED := build/tree/.installed

setup: $(INSTALLED)
	@$(BIN)/python -m fork assemble

$(INSTALLED): .venv/.requirements setup.py fork/release.py
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	@touch $@

.venv/.requirements: $(wildcard requirements/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements/dev.txt
	@touch $@

# The launcher ignores CUDA_VISIBLE_DEVICES when it is given --num_gpus.
demo: setup
	@echo "The first run downloads the model and compiles an op, which takes a few minutes."
	@$(BIN)/python -c "import sys, torch; sys.exit(torch.cuda.device_count() < $(RANKS))" \
		|| export DS_ACCELERATOR=cpu OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1}; \
		ranks="--num_gpus $(RANKS)"; \
		if [ -n "$$CUDA_VISIBLE_DEVICES" ] && [ "$$DS_ACCELERATOR" != cpu ]; then \
			ranks="--include localhost:$$(echo "$$CUDA_VISIBLE_DEVICES" | cut -d, -f1-$(RANKS))"; fi; \
		set -x; $(BIN)/deepspeed $$ranks examples/finetune.py $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

test-install: setup
	bash tests/check_install.sh

# Older releases of transformers, each in a folder of its own that goes before .venv on the path.
VERSIONS ?= $(basename $(notdir $(wildcard requirements/versions/*.txt)))
VERSION_TESTS ?= tests/unit/runtime/zero $(wildcard tests/unit/runtime/test_config_*.py) \
	$(patsubst %,tests/unit/runtime/sequence_parallel/test_%.py,loss loss_graph training_step sliced_inputs \
		tiled_loss log_probs)

# The pytest plugin that .venv lists for huggingface_hub is not in its older release.
test-versions: setup $(VERSIONS:%=build/versions/%/.installed)
	@failed=; for version in $(VERSIONS); do \
		echo "transformers $$version"; \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/build/versions/$$version$${PYTHONPATH:+:$$PYTHONPATH} \
			$(BIN)/python -m pytest $(VERSION_TESTS) $(ARGS) || failed="$$failed $$version"; \
	done; test -z "$$failed" || { echo "Failed with transformers$$failed"; exit 1; }

build/versions/%/.installed: requirements/versions/%.txt | setup
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	@touch $@

gpu-bundle: setup
	$(BIN)/python -m gpu_check.bundle $(ARGS)

# No setup: it must run with no network, on the machine's own torch and a bundle.
gpu-check:
	$(PYTHON) -m gpu_check $(ARGS)

lint: setup
	$(BIN)/ruff check .
	@echo yapf --diff; $(BIN)/yapf --diff --parallel $(SOURCES)
	$(BIN)/mypy

format: setup
	@$(BIN)/yapf --in-place --parallel $(SOURCES)
