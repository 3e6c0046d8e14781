# Every target sets up what it needs, inside this folder.
PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
JOBS ?= 2

BIN := .venv/bin
CATALYST := .venv-catalyst
CUDA := .venv-cuda
SIMULATOR := build/simulator/libcuda.so.1
DEV_REQUIREMENTS := $(addprefix requirements/,dev.txt frameworks.txt portable.txt traces.txt web.txt)

# Most installed files are never imported. The rest are compiled at their first import, and kept.
INSTALL := pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint unit web bench bench-gpu matrix asan wheel wheel-check

demo: .venv/installed
	$(BIN)/torchblame demo

test:
	$(MAKE) --jobs=$(JOBS) --output-sync lint web $(CATALYST)/installed
	$(MAKE) unit

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: .venv/installed-dev $(CATALYST)/installed
	$(BIN)/torchblame doctor
	TORCHBLAME_CATALYST_PYTHON=$(CURDIR)/$(CATALYST)/bin/python \
		$(BIN)/python -m pytest -n $(JOBS) --dist loadfile --ignore tests/gpu $(PYTEST_ARGS)

# On this machine's GPU, or else on the simulated one. torch's CUDA build is several GB.
test-gpu: $(CUDA)/installed $(SIMULATOR)
	$(CUDA)/bin/torchblame doctor
	$(CUDA)/bin/python -m pytest -n $(JOBS) --dist loadfile $(or $(PYTEST_ARGS),tests/gpu)

# It is named as the driver, which Triton links with.
$(SIMULATOR): $(wildcard tests/gpu/simulator/*.cpp tests/gpu/simulator/*.h) | $(CUDA)/installed
	mkdir -p $(@D)
	nvidia=$$($(CUDA)/bin/python -c 'import nvidia; print(*nvidia.__path__)') && \
	$(CXX) -std=c++20 -O1 -Wall -Werror -shared -fPIC -Wl,-soname,$(@F) $(filter %.cpp,$^) \
		-isystem $$nvidia/cu13/include -isystem $$nvidia/nccl/include -ldl -o $@

# The page's bundle is committed, so only this check needs Node.
web:
ifeq ($(shell command -v npm),)
	@echo "npm is not installed: skipping the check of the page's source"
else
	cd web && npm ci --no-audit --no-fund && npm run check && npm run fresh
endif

# Those on the simulated GPU are left out until `make test-gpu` has set it up.
bench: .venv/installed-dev
	rm -rf build/peers
	$(BIN)/python -m bench $(ONLY)

bench-gpu: $(CUDA)/installed $(SIMULATOR)
	$(CUDA)/bin/python -m bench.gpu

wheel:
	PYTHON=$(PYTHON) tools/wheel/build.sh

# Installs what is in dist/ beside a CPU and a CUDA build of torch, and runs the demo.
wheel-check: wheel .venv/installed $(CUDA)/installed
	$(PYTHON) tools/wheel/check.py $(BIN)/python $(CUDA)/bin/python

matrix:
	tools/matrix.sh

asan: .venv/installed-dev
	tools/asan.sh $(PYTEST_ARGS)

# torch comes first, or another package would choose its version.
%/installed-torch:
	$(PYTHON) -m venv $*
	$*/bin/$(INSTALL) '$(TORCH)'
	touch $@
.PRECIOUS: %/installed-torch

.venv/installed: .venv/installed-torch pyproject.toml
	$(BIN)/$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed $(DEV_REQUIREMENTS)
	$(BIN)/$(INSTALL) $(addprefix -r ,$(DEV_REQUIREMENTS))
	touch $@

$(CATALYST)/installed: $(CATALYST)/installed-torch pyproject.toml requirements/catalyst.txt
	$(CATALYST)/bin/$(INSTALL) -r requirements/catalyst.txt --editable .
	touch $@

$(CUDA)/installed: pyproject.toml requirements/gpu.txt
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/$(INSTALL) '$(CUDA_TORCH)' -r requirements/gpu.txt --editable .
	touch $@
