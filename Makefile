# Every target sets up its own virtual environment, with or without a GPU.

PYTHON ?= python3
TORCH ?= torch==2.13.0
# The compiler that PyTorch's CUDA builds pin, so that a machine without a GPU checks the same binaries.
TOOLKIT ?= cuda-toolkit==13.0.*
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
# A model this small repeats itself when it is rounded to 4 bits without calibration, which takes minutes.
BITS ?= 8
GROUP_SIZE ?= 128
# Other compilers that users get: the oldest that we support, the one with a fault in cache hints, and the newest.
NVRTC ?= 12.8 13.2 newest
PYTEST_FLAGS ?= -n 2 --dist worksteal

VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEMO_INSTALLED := $(VENV)/.demo-installed
VLLM_VENV := .venv-vllm
VLLM_INSTALLED := $(VLLM_VENV)/.installed
# The kernels are compiled at run time, so only the extension's sources call for a new build.
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/runtime/* csrc/cpu/* csrc/cpu/*/* csrc/kernels/*/*.h)
CXX_SOURCES = $(shell find csrc tests bench -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-nvrtc test-vllm lint install install-vllm clean

demo: $(DEMO_INSTALLED)
	$(BIN)/dqgemm generate "$(MODEL)" "$(PROMPT)" --bits $(BITS) --group-size $(GROUP_SIZE)

test: lint
	$(BIN)/pytest $(PYTEST_FLAGS)

test-nvrtc: $(NVRTC:%=test-nvrtc-%)

test-nvrtc-%: install
	test -d $(VENV)/nvrtc/$* || $(BIN)/pip install --no-warn-conflicts --target $(VENV)/nvrtc/$* \
		"cuda-toolkit[nvrtc,cudart]$(if $(filter newest,$*),,==$*.*)"
	PYTHONPATH=$(VENV)/nvrtc/$* NVRTC_UNDER_TEST=$(VENV)/nvrtc/$* $(BIN)/pytest tests/test_build.py -k sample

test-vllm: install-vllm
	$(VLLM_VENV)/bin/pytest tests/vllm_plugin

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run -Werror $(CXX_SOURCES)

install: $(INSTALLED)

install-vllm: $(VLLM_INSTALLED)

clean:
	rm -rf $(VENV) $(VLLM_VENV) build dist *.egg-info dqgemm/_C.*.so

$(DEMO_INSTALLED): EXTRA := transformers
$(INSTALLED): EXTRA := test
$(DEMO_INSTALLED) $(INSTALLED): $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" "$(TOOLKIT)" --editable ".[$(EXTRA)]"
	touch $(DEMO_INSTALLED) $@

# vLLM's own dependencies are mostly GPU libraries, so only those that its model loader imports are installed.
$(VLLM_INSTALLED): $(BUILD_INPUTS) tests/vllm_plugin/requirements.txt
	test -x $(VLLM_VENV)/bin/pip || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install "$(TORCH)" "$(TOOLKIT)" --requirement tests/vllm_plugin/requirements.txt --editable .
	$(VLLM_VENV)/bin/pip install --no-deps vllm==0.35.0
	touch $@
