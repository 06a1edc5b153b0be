PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# DeepSpeed's op builder and launcher look for ninja and python on PATH.
export PATH := $(BIN):$(PATH)
# Without cached bytecode, each process that a test starts would compile DeepSpeed anew.
export PYTHONDONTWRITEBYTECODE :=

RANKS ?= 2
# A test's ranks often wait for each other, and a second pytest fills those gaps. 0 runs all in one process.
WORKERS ?= 2
PYTEST = $(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadscope
SOURCES = $(shell find setup.py fork gpu_check deepspeed examples benchmarks tests -name '*.py')

.PHONY: setup demo ops test test-fast test-install test-short-set test-trainers test-releases test-oldest test-versions
.PHONY: gpu-bundle gpu-check lint format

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

# The tests compile these on first use. This target lets that happen beside other work.
ops: setup
	cd tests && $(BIN)/python -c "from unit.common import build_ops_once; build_ops_once('simulated')"

test: setup
	$(PYTEST) $(ARGS)

# The first case of each test of loading, batch sizes, sequence parallelism, the loss and saving, but those marked slow.
test-fast: setup
	$(PYTEST) --fast tests/unit/runtime $(ARGS)

test-install: setup
	bash tests/check_install.sh

# Older releases of transformers, each in a folder of its own that goes before .venv on the path.
VERSIONS ?= $(basename $(notdir $(wildcard requirements/versions/*.txt)))
CI_VERSIONS := 4.51.3 4.57.6 5.0.0 5.17.0
SHORT_SET := tests/unit/runtime/zero/test_whole_run.py::TestShortSet
VERSION_TESTS ?= tests/unit/runtime/zero tests/unit/runtime/saving/test_waiting.py \
	$(wildcard tests/unit/runtime/test_config_*.py) \
	$(patsubst %,tests/unit/runtime/sequence_parallel/test_%.py,loss loss_graph training_step sliced_inputs \
		tiled_loss log_probs)

# $(1) are versions, and $(2) tests. The pytest plugin that .venv lists for huggingface_hub is not in older releases.
define test_on
@failed=; for version in $(1); do \
	echo "transformers $$version"; \
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/build/versions/$$version$${PYTHONPATH:+:$$PYTHONPATH} \
		$(BIN)/python -m pytest --no-assemble $(2) $(ARGS) || failed="$$failed $$version"; \
done; test -z "$$failed" || { echo "Failed with transformers$$failed"; exit 1; }
endef

SHORT_SETS := $(CI_VERSIONS:%=short-set-%)
.PHONY: $(SHORT_SETS)

# Two at a time, since most of the time goes to imports, on one core.
test-short-set: setup
	@$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync $(SHORT_SETS)

$(SHORT_SETS): short-set-%: setup build/versions/%/.installed
	$(call test_on,$*,$(SHORT_SET))

# Those whose files also pin TRL.
TRAINER_VERSIONS := 4.57.6 5.17.0
TRAINER_TESTS := $(patsubst %,tests/unit/runtime/sequence_parallel/test_%.py,trainer trainer_checkpoints trl accelerate)
TRAINER_SETS := $(TRAINER_VERSIONS:%=trainers-%)
.PHONY: $(TRAINER_SETS)

test-trainers: setup
	@$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync $(TRAINER_SETS)

$(TRAINER_SETS): trainers-%: setup build/versions/%/.installed
	$(call test_on,$*,$(TRAINER_TESTS))

test-versions: test-trainers test-releases test-oldest

test-releases: setup $(VERSIONS:%=build/versions/%/.installed)
	$(call test_on,$(VERSIONS),$(VERSION_TESTS))

# Compiling every model's file would take longer than the short set does. Those in use are cached on import.
build/versions/%/.installed: requirements/versions/%.txt $(wildcard requirements/versions/hub-*.in) | setup
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	@touch $@

OLDEST_PYTHON ?= python3.10
OLDEST_VENV ?= $(CURDIR)/build/oldest

# Ops that were compiled for one torch do not load in another.
test-oldest: setup $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python -m pip install --quiet --no-deps --force-reinstall .
	PATH=$(OLDEST_VENV)/bin:$$PATH TORCH_EXTENSIONS_DIR=$(OLDEST_VENV)/ops python -m pytest $(VERSION_TESTS) $(ARGS)

$(OLDEST_VENV)/.installed: requirements/versions/oldest.in
	test -x $(@D)/bin/python || $(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

gpu-bundle: setup
	$(BIN)/python -m gpu_check.bundle $(ARGS)

# No setup: it must run with no network, on the machine's own torch and a bundle.
gpu-check:
	$(PYTHON) -m gpu_check $(ARGS)

lint: setup
	$(BIN)/ruff check .
	@echo yapf --diff; $(BIN)/yapf --diff --parallel $(SOURCES)
	@echo mypy; $(BIN)/mypy setup.py fork gpu_check examples benchmarks \
		$(addprefix build/tree/,$(shell find deepspeed op_builder -name '*.py'))

format: setup
	@$(BIN)/yapf --in-place --parallel $(SOURCES)
