PYTHON ?= python3
VENV ?= .venv
CUDA ?= cuda13
BIN = $(VENV)/bin
# Any interpreter may be named instead of the one that micromamba installs.
NEWEST_PYTHON ?= build/python-3.14/bin/python
QUICK = core optimizers training data serializers release_0_1 export/caffe compiler/schedule \
	functions/test_behaviour.py capture/test_decorator.py capture/test_hazards.py
PER_PLATFORM = functions/test_table.py::test_compiled_is_eager platforms support \
	compiler/test_numbers.py $(patsubst %,compiler/targets/cpu/test_%.py,maths runtime team)
CPU_EXTRAS = hdf5,safetensors,plot,images,special,onnx,caffe,pretrained,mpi
SIMULATED = STATICGRAPH_TEST_GPU=1 PYTHONPATH=$(CURDIR)/tests/simulated_gpu:$(abspath $(VENV)/cupy)
PER_PYTHON = cpython fallbacks hazards transaction wrappers

.PHONY: demo test test-quick test-gpu test-simulated-gpu test-numba test-newest-python lint docs
.PHONY: test-imports test-simulated-gpu-sample gpu-visit test-aarch64 test-wine test-lowest test-ptx

demo: $(VENV)/installed
	$(BIN)/python examples/mnist.py

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto
ifeq ($(shell uname -sm),Linux x86_64)
	$(MAKE) test-simulated-gpu-sample
endif

test-quick: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto $(addprefix tests/,$(QUICK))

test-simulated-gpu: $(VENV)/installed-test $(VENV)/cupy/installed
	$(SIMULATED) $(BIN)/python -m pytest -q -n auto -m gpu

test-simulated-gpu-sample: $(VENV)/installed-test $(VENV)/cupy/installed
	$(SIMULATED) $(BIN)/python -m pytest -q -n auto -m gpu @tests/cuda/sample.txt

test-ptx: $(VENV)/installed-test
	STATICGRAPH_TEST_ALL_PTX=1 $(BIN)/python -m pytest -q -n auto tests/cuda

test-numba: $(VENV)/installed-test
	STATICGRAPH_BACKEND=numba STATICGRAPH_TEST_NUMBA_PROGRAMS=120 $(BIN)/python -m pytest -q -n auto \
		tests/functions/test_table.py::test_compiled_is_eager tests/capture/test_hazards.py tests/kernels
	STATICGRAPH_BACKEND=numba $(BIN)/python examples/mnist.py

test-imports: $(VENV)/installed-test
	STATICGRAPH_TEST_ALL_IMPORTS=1 $(BIN)/python -m pytest -q -n auto tests/importing tests/export \
		tests/functions/test_table_exported.py

test-gpu: $(VENV)/installed-test $(VENV)/installed-$(CUDA)
	STATICGRAPH_TEST_GPU=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 12 -m gpu

gpu-visit: $(VENV)/installed-test $(VENV)/installed-$(CUDA)
	$(BIN)/python -m benchmarks.gpu_visit

test-newest-python: $(filter build/%,$(NEWEST_PYTHON))
	$(NEWEST_PYTHON) -m venv --clear build/newest
	build/newest/bin/python -m pip install -q -e . pytest pytest-xdist
	build/newest/bin/python -m pytest -q -n auto $(patsubst %,tests/capture/test_%.py,$(PER_PYTHON))

test-aarch64 test-wine: test-%: build/%/python
	$< -m pytest -q -n auto $(addprefix tests/,$(PER_PLATFORM))
	$< examples/mnist.py --epochs 1 --width 32

test-lowest: build/lowest/installed
	build/lowest/bin/python -m pytest -q -n auto

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

# It stays off the path of the other tests. The simulation replaces private parts of this version.
$(VENV)/cupy/installed: | $(VENV)/installed
	$(BIN)/python -m pip install -q --no-deps --no-compile -t $(@D) "cupy-cuda13x~=14.2.0" cuda-pathfinder
	touch $@

build/aarch64/python build/wine/python: build/%/python: tests/platforms/%.sh pyproject.toml
	PYTHON=$(PYTHON) $< build/$*

# The tests' own tools come second, at the newest versions that fit.
build/lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q uv
	$(@D)/bin/uv pip install -q -p $(@D) --resolution lowest-direct -e ".[$(CPU_EXTRAS)]"
	$(@D)/bin/uv pip freeze -q -p $(@D) --exclude-editable > $(@D)/versions.txt
	$(@D)/bin/uv pip install -q -p $(@D) --constraint $(@D)/versions.txt -e ".[test]"
	touch $@

build/python-%/bin/python:
	micromamba create -q -y -p $(CURDIR)/build/python-$* -c conda-forge python=$*
