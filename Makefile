# `make demo` and `make test` install what they need: Debian's packages where they are missing, and the rest in .venv.
# Without a GPU, `make test UV_TORCH_BACKEND=cpu` takes PyTorch's much smaller CPU build from PyTorch's own index.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
BUILD_TYPE ?= Release

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
RELEASE := build/release
SANITIZE := build/sanitize
TIDY := build/tidy
NVRTCS := $(abspath $(VENV))/nvrtc
PREFIX := $(abspath build/install)
# One name for the compiler, so that the wheel finds in ccache what `build` has compiled.
export CXX
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING
BUILD := $(BIN)/cmake --build
CXX_FILES = $(shell find cmake examples include python src tests -name '*.cpp' -o -name '*.h' -o -name '*.cuh')

.PHONY: build demo test lint tidy format test-cpp test-package test-python fuzz fuzz-torch wheel test-wheel clean
.NOTPARALLEL:  # each step uses every core

# Afterwards $(VENV) has `import epifuse`, with the Python sources live, and the `epifuse` command.
build: $(VENV)/.build
	$(CONFIGURE) -B $(RELEASE) -DCMAKE_BUILD_TYPE=$(BUILD_TYPE) -DEPIFUSE_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python
	$(BUILD) $(RELEASE) -j $(JOBS) --target epifuse_python epifuse_main
	echo $(abspath $(RELEASE))/python > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/epifuse.pth"
	ln -sf $(abspath $(RELEASE))/bin/epifuse $(BIN)/epifuse

demo: build $(VENV)/.demo
	$(BIN)/python examples/mlp.py

test: lint tidy test-cpp test-package test-python

lint: $(VENV)/.test
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# clang-tidy cannot read GCC's precompiled headers, so it gets compile commands of its own.
tidy: $(VENV)/.build $(VENV)/.test
	$(CONFIGURE) -B $(TIDY) -DEPIFUSE_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	$(BUILD) $(TIDY) --target generated/device_headers.inc
	@echo clang-tidy; printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | \
		xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p $(TIDY)

format: $(VENV)/.test
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

test-cpp: $(VENV)/.test
	$(CONFIGURE) -B $(SANITIZE) -DCMAKE_CXX_FLAGS=-O0 -DEPIFUSE_TESTS=ON -DEPIFUSE_SANITIZE=ON
	$(BUILD) $(SANITIZE) -j $(JOBS)
	$(BIN)/ctest --test-dir $(SANITIZE) -j $(JOBS) --output-on-failure --no-tests=error

# Builds and runs the C++ example against an installed copy.
test-package: build
	$(BIN)/cmake --install $(RELEASE) --prefix $(PREFIX)
	$(BIN)/cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(PREFIX)
	$(BUILD) build/example
	$(BIN)/ctest --test-dir build/example --output-on-failure --no-tests=error

# PyTorch's threads spin while they wait, which starves the other workers. Many containers turn the bytecode cache off,
# and each of the tests' processes would then compile PyTorch's sources anew.
test-python: build $(VENV)/.test $(VENV)/.nvrtcs
	TEST_NVRTCS=$(NVRTCS) OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(JOBS) --maxprocesses 4

# Not part of `make test`. It needs Clang and its runtime (libclang-rt-dev).
FUZZ_SECONDS ?= 600
fuzz: $(VENV)/.build
	$(CONFIGURE) -B build/fuzz -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS=-O1 -DEPIFUSE_FUZZ=ON
	$(BUILD) build/fuzz -j $(JOBS) --target program_fuzzer file_fuzzer
	for kind in program file; do \
		mkdir -p build/fuzz/$$kind && build/fuzz/$${kind}_fuzzer build/fuzz/$$kind tests/fuzz/$${kind}_seeds \
			-max_len=1024 -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

# Random models through torch.compile. `make test` runs a few. On a GPU, add FUZZ_DEVICE=cuda.
FUZZ_DEVICE ?= cpu
FUZZ_TORCH = cd tests/fuzz && $(BIN)/python -m torch_fuzzer --device $(FUZZ_DEVICE) --jobs $(JOBS)
fuzz-torch: build $(VENV)/.demo
	$(FUZZ_TORCH) 0:3000
	$(FUZZ_TORCH) 3000:3300 --codegen

# Its manylinux tag is the oldest that this machine's C and C++ libraries allow.
wheel: $(VENV)/.wheel
	rm -rf build/untagged
	$(BIN)/uv build --wheel --python $(BIN)/python -o build/untagged -C build-dir=build/wheel \
		-C cmake.build-type=$(BUILD_TYPE)
	rm -f dist/epifuse-*.whl
	$(BIN)/auditwheel repair -w dist build/untagged/*.whl

# Installs the wheel in an environment of its own, and runs it with no compiler on the PATH.
test-wheel: wheel
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/clean
	$(BIN)/uv pip install --quiet --python build/clean/bin/python numpy "$$(echo dist/epifuse-*.whl)[cu13]"
	env -i PATH=$(abspath build/clean/bin) EPIFUSE_CACHE_DIR=$(abspath build/clean/cache) python tests/wheel/main_job.py

clean:
	rm -rf build dist

$(VENV)/.created: tools/install-packages
	tools/install-packages $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==0.13.15
	touch $@

# One for each dependency group of pyproject.toml.
$(VENV)/.build $(VENV)/.demo $(VENV)/.wheel: $(VENV)/.%: pyproject.toml $(VENV)/.created
	$(INSTALL) --group $*
	touch $@

$(VENV)/.test: pyproject.toml $(VENV)/.created
	$(INSTALL) --group test
	$(INSTALL) --group headers --no-deps
	touch $@

# The oldest NVRTC that epifuse accepts, the one in PyTorch's CUDA 12.8 builds, and the newest. They share their file
# names, so each has a folder.
$(VENV)/.nvrtcs: $(VENV)/.created
	$(INSTALL) --target $(NVRTCS)/12.4 'nvidia-cuda-nvrtc-cu12==12.4.*'
	$(INSTALL) --target $(NVRTCS)/12.8 'nvidia-cuda-nvrtc-cu12==12.8.*'
	$(INSTALL) --target $(NVRTCS)/newest 'nvidia-cuda-nvrtc>=13,<14'
	touch $@
