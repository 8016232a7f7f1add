# The tests start hundreds of processes, and each would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PYTEST := -m pytest -q
# Three on two cores, since a worker often waits for its children. An idle one takes over tests.
WORKERS := -n 3 --dist worksteal
SIDE_BY_SIDE := --no-print-directory --jobs 3
ARGUMENT_TESTS := tests/planning tests/parallel/test_groups.py tests/training/test_arguments.py \
	tests/training/test_arguments_on_hpu.py tests/training/test_removed_flags.py \
	tests/training/test_setup_with_mocks.py
TRAINER_TESTS := tests/test_contracts.py tests/checkpoints/test_contracts.py \
	tests/checkpoints/test_stopping.py tests/finetune/test_packing.py \
	tests/parallel/test_context_parallel.py \
	tests/parallel/test_data_parallel.py tests/training/test_trainer.py \
	$(addprefix tests/training/test_,trainer_on_hpu.py attention.py buckets.py metrics.py \
	host_reads.py lazy_mode.py optimizer.py seq2seq.py overrides.py upstream.py) \
	tests/training/test_same_learning.py::test_whatever_form_the_model_has
# The Python and the torch of the Dockerfile's image, with the Transformers that it installs.
OWNERS_PYTHON := PYTHONPATH=$(CURDIR)/.venv-5.3/newest .venv-5.3/bin/python
OWNERS_TESTS := tests/modeling/test_compiling.py tests/simulator/test_compiler.py \
	tests/training/test_compile_mode.py::test_a_loop_falls_back_too_and_strict_refuses \
	tests/cli/test_rehearse_compiled.py::test_each_break_and_recompilation_has_its_line_and_its_cause
PEER_TESTS := tests/integrations/test_optimum_habana.py tests/project/test_extras.py
TEST_ENVIRONMENTS := .venv/.dev .venv-5.3/.ready .venv-4.55/.ready .venv-peer/.ready \
	.venv-extras/.ready
# The longest first.
COMPAT := $(addprefix compat-,programs 5.3 newest peer extras 4.55)

.PHONY: demo environments docs test suite test-compat $(COMPAT) test-long bench \
	bench-architectures bench-memory bench-checkpoints bench-estimate bench-train lint format

demo: .venv/.base
	$(BIN)/gaudi-ext train --max_length 128 --max_steps 70 --save_strategy no

environments:
	$(MAKE) $(SIDE_BY_SIDE) $(TEST_ENVIRONMENTS)

test: .venv/.dev
	$(MAKE) $(SIDE_BY_SIDE) lint suite

suite: .venv/.dev
	$(BIN)/python $(PYTEST) $(WORKERS)

# One run fills the cores while another starts or ends. Most have no workers, to import less.
test-compat: environments
	$(MAKE) $(SIDE_BY_SIDE) --output-sync --keep-going $(COMPAT)

compat-programs: .venv/.dev
	$(BIN)/python $(PYTEST) $(WORKERS) -m 'compat and not long and not gaudi'

compat-5.3: .venv-5.3/.ready
	.venv-5.3/bin/python $(PYTEST) $(TRAINER_TESTS) -k 'not four_ranks and not two_by_two'

compat-newest: .venv-5.3/.ready
	$(OWNERS_PYTHON) $(PYTEST) $(OWNERS_TESTS)

compat-peer: .venv-peer/.ready
	.venv-peer/bin/python $(PYTEST) $(PEER_TESTS)

compat-extras: .venv-extras/.ready
	.venv-extras/bin/python $(PYTEST) tests/extras tests/project/test_extras.py

compat-4.55: .venv-4.55/.ready
	.venv-4.55/bin/python $(PYTEST) $(ARGUMENT_TESTS)

test-long: environments .venv-llamafactory/.ready
	$(BIN)/python $(PYTEST) $(WORKERS) -m 'long and not gaudi'
	.venv-peer/bin/python $(PYTEST) -m 'long and not gaudi' $(PEER_TESTS)
	.venv-extras/bin/python $(PYTEST) -m 'long and not gaudi' tests/extras
	.venv-llamafactory/bin/python $(PYTEST) -n 2 -m 'long and not gaudi' \
		tests/patching/test_llama_factory.py
	$(OWNERS_PYTHON) $(PYTEST) -n 2 tests/training/test_compile_mode.py \
		tests/cli/test_rehearse_compiled.py

docs: .venv/.base
	$(BIN)/python -m scripts.flag_reference

bench: .venv/.dev .venv-peer/.ready
	$(BIN)/python benchmarks/peers.py .venv-peer/bin/python

bench-architectures: .venv/.base
	$(BIN)/python benchmarks/architectures.py

bench-memory: .venv/.base
	$(BIN)/python benchmarks/activation_memory.py
	$(BIN)/python benchmarks/model_memory.py

bench-checkpoints: .venv/.base
	$(BIN)/python benchmarks/checkpoint_cost.py

bench-estimate: .venv/.dev
	$(BIN)/python benchmarks/estimates.py

bench-train: .venv/.dev
	$(BIN)/python benchmarks/train_speed.py
	$(BIN)/python benchmarks/train_memory.py
	$(BIN)/python benchmarks/host_memory.py

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/hadolint Dockerfile.gaudi

format: .venv/.dev
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format

.venv/.base: pyproject.toml
	scripts/make-venv .venv --editable .
	touch $@

# The release on which Intel's fork is based.
.venv/.dev: export DEEPSPEED_VERSION ?= 0.16.1
.venv/.dev: pyproject.toml scripts/make-venv
	scripts/make-venv .venv --editable '.[dev]'
	$(BIN)/python -c 'import optimum_gaudi_ext.trl' # Or each worker compiles the same files at once.
	touch $@

# The tests import little of what is installed, so Python compiles that as it goes.
.venv/.dev: export PIP_COMPILE = false
.venv-%/.ready: export PIP_COMPILE = false

BORROWERS := $(patsubst %,.venv-%/.ready,peer extras 4.55 llamafactory)
$(BORROWERS): private export TORCH_FROM = .venv
$(BORROWERS): | .venv/.dev

# Naming its pins spares pip ten minutes of search. PEFT 1 drops Transformers 4.
.venv-peer/.ready: pyproject.toml
	scripts/make-venv .venv-peer --editable '.[habana]' deepspeed 'peft<1' pytest pytest-xdist \
		transformers==4.55.4 'huggingface-hub[hf_xet]<1' optimum-habana==1.21.2
	touch $@

# Apart, since Transformers and PEFT import these wherever they are installed, which takes seconds.
.venv-extras/.ready: pyproject.toml
	scripts/make-venv .venv-extras --editable '.[qlora,sentence-transformers]' pytest pytest-xdist
	touch $@

# The newest releases that it takes, and of its other needs only those that training on text has.
# It imports torchaudio, whose compiled part needs CUDA and is optional.
.venv-llamafactory/.ready: pyproject.toml
	scripts/make-venv .venv-llamafactory --editable . pytest pytest-xdist omegaconf pillow \
		transformers==5.6.0 trl==0.24.0 accelerate==1.11.0 peft==0.18.1 datasets==4.0.0
	.venv-llamafactory/bin/pip install --quiet --no-deps llamafactory==0.9.5 'torchaudio==2.11.*'
	rm -f .venv-llamafactory/lib/*/site-packages/torchaudio/lib/*.so
	touch $@

# The oldest Transformers that the arguments support.
.venv-4.55/.ready: pyproject.toml
	scripts/make-venv .venv-4.55 --editable '.[peft,tensorboard,test]' 'transformers==4.55.*' 'peft<1'
	touch $@

# The oldest that the trainers support, on the Python and the torch of the Dockerfile's image.
.venv-5.3/.ready: pyproject.toml scripts/make-venv
	test -e .venv-5.3/bin/python3.12 || rm -rf .venv-5.3
	python=$$(scripts/find-python 3.12) && PYTHON=$$python TORCH_VERSION=2.11.0 scripts/make-venv \
		.venv-5.3 --editable '.[peft,tensorboard,test]' 'transformers==5.3.*' 'peft<1'
	rm -rf .venv-5.3/newest
	.venv-5.3/bin/pip install --quiet --no-warn-conflicts --target .venv-5.3/newest transformers
	touch $@
