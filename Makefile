PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-fast lint format compile-matrix compile-cuda-12.6 memcheck lm-eval

demo: $(READY)
	$(BIN)/eightfold chat HuggingFaceTB/SmolLM2-135M-Instruct --quantization fp8 \
		--temperature 0 --max-tokens 200 -q "Why is the sky blue? Answer in two sentences."

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

test-fast: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup -m 'not (gpu or hub or slow)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Every kernel for every GPU: on the pinned, oldest and newest Triton, and on one with a known compiler bug.
compile-matrix: .venv/triton-3.6.0 .venv/triton-3.9.0 .venv/triton-3.3.0
	$(BIN)/pytest -q --whole-matrix tests/kernels/test_compile_matrix.py
	PYTHONPATH=.venv/triton-3.6.0 $(BIN)/pytest -q --whole-matrix tests/kernels/test_compile_matrix.py
	PYTHONPATH=.venv/triton-3.9.0 $(BIN)/pytest -q --whole-matrix tests/kernels/test_compile_matrix.py
	PYTHONPATH=.venv/triton-3.3.0 $(BIN)/pytest -q tests/scenarios/test_turing_compiler_bug.py

# The CUDA kernels, with the NVRTC that PyTorch for CUDA 12.6 loads.
OLD_NVRTC := $(CURDIR)/.venv/cuda-12.6/nvidia/cuda_nvrtc/lib
compile-cuda-12.6: .venv/cuda-12.6
	LD_PRELOAD=$(OLD_NVRTC)/libnvrtc.so.12 LD_LIBRARY_PATH=$(OLD_NVRTC) PYTHONPATH=.venv/cuda-12.6 \
		$(BIN)/pytest -q --whole-matrix tests/kernels/test_compile_matrix.py -k 'test_every_kernel and (sm_75 or sm_90)'

# Each tensor is an allocation of its own, so that one byte too far shows. Graphs and the giant tensors stay out.
memcheck: $(READY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
		--kernel-name-exclude kns=_ZN $(BIN)/pytest -q -m gpu --no-guards $(ARCH:%=--arch %) tests/kernels \
		-k 'not (trial or launch or two_to_the_31 or more_tokens)'

lm-eval: $(READY)
	$(BIN)/pip install --quiet -c requirements-dev.txt 'lm-eval[api]==0.4.13' accelerate
	$(BIN)/pytest -q tests/server/test_lm_eval.py

.venv/triton-%: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ triton==$*

.venv/cuda-12.6: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-cuda-nvrtc-cu12==12.6.85 cuda-bindings==12.9.4

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@
