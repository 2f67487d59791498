# Every target sets up what it needs in .venv. The host supplies Python 3.10+ and a C++20 compiler.

PYTHON ?= python3
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP := $(VENV)/bin/pip install --quiet
CXX_FILES := $(shell find csrc verify -name '*.cpp' -o -name '*.h')
PACKAGE_FILES := pyproject.toml CMakeLists.txt \
	$(shell find cmake csrc shmloader -type f -not -path "csrc/tests/*" -not -name '*.pyc')
INSTALL := _SHMLOADER_NEEDS_MODULE=1 $(PIP) --no-deps --no-build-isolation \
	-Ccmake.define.SHMLOADER_WERROR=ON -Ccmake.define.SHMLOADER_DEVELOPMENT=ON

.PHONY: demo test test-cpp test-python test-frameworks test-parity test-slow test-newest test-oldest
.PHONY: test-forkserver test-posix test-posix-quick test-large-pages test-windows test-aarch64 test-gvisor
.PHONY: build-windows build-macos wheel test-memory-limit test-gpu lint format verify bench clean

# make demo IMAGES=folder trains on your own JPEG files.
demo: $(VENV)/.package
	$(VENV)/bin/python examples/train_jpeg.py $(if $(IMAGES),--images "$(IMAGES)")

test: test-cpp test-python

test-cpp: $(VENV)/.tools
	verify/cpp.sh

test-python: $(VENV)/.package
	$(VENV)/bin/pytest -q -n 3 -m 'not slow'

test-frameworks: $(VENV)/.package $(VENV)/.frameworks
	$(VENV)/bin/pytest -q -n 2 tests/frameworks

# make test-parity ARGS=-rP prints the figures of stock and of the ring.
test-parity: $(VENV)/.package
	$(VENV)/bin/pytest -q -n 3 tests/parity $(ARGS)

# What `make test` and CI leave out to save time.
test-slow: $(VENV)/.package
	$(VENV)/bin/pytest -q -n 3 -m slow

# The whole suite on the newest and the oldest versions. These need micromamba.
test-newest: $(VENV)/.tools
	scripts/test-version.sh 3.14 torch numpy

test-oldest: $(VENV)/.tools
	scripts/test-version.sh 3.10 'torch==2.4.*' 'numpy==1.23.*'

# The back end that macOS uses, on Linux. CI runs the quick one.
POSIX := PYTHONPATH=$(abspath build/posix/site) $(VENV)/bin/pytest -q -n 3

test-posix-quick: build/posix/.package $(VENV)/.package
	verify/cpp.sh portable
	$(POSIX) -m 'not slow' tests/portable tests/codec/test_batches.py tests/codec/test_leases.py

test-posix: build/posix/.package $(VENV)/.package
	verify/cpp.sh portable
	$(POSIX) tests tests/portable

TRANSPORT := $(addprefix tests/codec/test_,batches.py batch_types.py leases.py sample_errors.py) \
	tests/pool/test_deaths.py

# For a slow host: the tests of the transport that start few new interpreters.
BROAD := $(foreach name,batches batch_types collate deaths empty leases lifecycle prefetch stats \
	dataloader_arguments restarts bad_samples sample_errors shared_list cache, \
	$(wildcard tests/*/test_$(name).py))

# The transport under forkserver, which is the default from Python 3.14.
test-forkserver: $(VENV)/.package
	$(VENV)/bin/pytest -q -n 3 -m 'not slow' --start-method forkserver $(TRANSPORT)

test-large-pages: $(VENV)/.package
	_SHMLOADER_PAGE_BYTES=65536 verify/cpp.sh clang
	_SHMLOADER_PAGE_BYTES=65536 $(VENV)/bin/pytest -q -n 3 $(BROAD) tests/dataset/test_spawned_datasets.py

build-windows: $(VENV)/.tools
	scripts/hosts/windows.sh build

test-windows: $(VENV)/.tools
	scripts/hosts/windows.sh cpp
	scripts/hosts/windows.sh python -m pytest -q --timeout 900 tests/portable

build-macos: $(VENV)/.tools
	scripts/hosts/macos.sh

test-aarch64: $(VENV)/.tools
	scripts/hosts/aarch64.sh cpp
	scripts/hosts/aarch64.sh python -m pytest -q -n 2 --timeout 900 -m 'not slow' $(BROAD)

test-gvisor: $(VENV)/.package
	scripts/hosts/gvisor.sh cpp
	scripts/hosts/gvisor.sh python -m pytest -q -n 2 --timeout 600 -m 'not slow' \
		$(BROAD) tests/portable

wheel: $(VENV)/.tools
	scripts/wheel.sh

# make test-memory-limit ARGS='--jobs training --limits 1024' runs one case.
test-memory-limit: $(VENV)/.package
	$(VENV)/bin/python verify/memory_limit.py $(ARGS)

# Uses the torch of $(PYTHON), in which shmloader and pytest must be installed. Needs no network.
# The benchmark runs even if a test fails, and stops itself after 240 s, so all ends in 8 minutes.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this torch finds no GPU'"
	timeout -s INT -k 10 170 $(PYTHON) -m pytest -v -o timeout=60 tests/device/test_cuda.py; \
	tests=$$?; \
	$(PYTHON) -m benchmarks.gpu --out $(or $(OUT),benchmarks/results)/gpu.json && exit $$tests

lint: $(VENV)/.tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/mypy

format: $(VENV)/.tools
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

# Needs spin, and clang with libFuzzer.
verify: $(VENV)/.tools
	verify/model.sh
	verify/fuzz.sh

bench: $(VENV)/.package
	$(PIP) -r benchmarks/requirements.txt
	$(VENV)/bin/python -m benchmarks.jobs --rounds 3 --out benchmarks/results/jobs.json
	$(VENV)/bin/python -m benchmarks.dealing --out benchmarks/results/dealing.json
	$(VENV)/bin/python -m benchmarks.seeds --out benchmarks/results/seeds.json
	$(VENV)/bin/python -m benchmarks.compare --rounds 7 --out benchmarks/results/compare.json
	$(VENV)/bin/python -m benchmarks.scaling --rounds 3 --out benchmarks/results/scaling.json
	$(VENV)/bin/python -m benchmarks.recovery --rounds 5 --out benchmarks/results/recovery.json
	$(VENV)/bin/python -m benchmarks.shared_list --out benchmarks/results/shared_list.json
	$(VENV)/bin/python -m benchmarks.cache --entries 10000000 --out benchmarks/results/cache.json
	$(VENV)/bin/python -m benchmarks.advice --out benchmarks/results/advice.json
	$(VENV)/bin/python -m benchmarks.moving --out benchmarks/results/moving.json
	$(VENV)/bin/python -m benchmarks.chart benchmarks/results/compare.json docs/speedup.png

clean:
	rm -rf $(VENV) build dist

# torch goes first and alone, so that nothing else picks a version of it.
$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) $$(grep '^torch==' $<)
	$(PIP) -r $<
	touch $@

$(VENV)/.package: $(VENV)/.tools $(PACKAGE_FILES)
	$(INSTALL) -Cbuild-dir=build/python .
	touch $@

build/posix/.package: $(VENV)/.tools $(PACKAGE_FILES)
	$(INSTALL) -Cbuild-dir=build/posix/module -Ccmake.define.SHMLOADER_PORTABLE=ON \
		-Ccmake.build-type=Debug -Ccmake.define.CMAKE_CXX_FLAGS_DEBUG=-D_GLIBCXX_ASSERTIONS \
		--upgrade --target build/posix/site .
	touch $@

$(VENV)/.frameworks: $(VENV)/.tools $(wildcard tests/frameworks/requirements*.txt)
	$(PIP) -c requirements-dev.txt -r tests/frameworks/requirements.txt
	$(PIP) --no-deps -r tests/frameworks/requirements-no-deps.txt
	touch $@
