PYTHON ?= python3
DEVICE ?= cuda
REPORT ?= build/gpu-report.md
BIN := .venv/bin
SOURCE := agent client common coordinator hooks protos
PROTOS := $(wildcard protos/meshcoord_protocol/v1/*.proto)
TRL := trl==1.21.0 peft==0.22.0
STUBS := $(PROTOS:.proto=_pb2.pyi)

.PHONY: help install check format test-pure test test-faults test-ecosystem test-long test-packaging test-xla test-newest-torch test-cuda-build test-kubernetes test-gpu gpu-wheels chaos demo bench reference protos protos-fresh clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile

install: .venv/installed ## Set up .venv, with meshcoord and the development tools
	@$(BIN)/python -m compileall -q $(SOURCE)

check: install $(STUBS) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install ## Format the code and apply safe fixes
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test-pure: install ## Run the tests that start no process
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not (processes or faults or ecosystem)' \
		$(addprefix tests/,agent common coordinator docs hooks protocol released simulation)

test: install ## Run the tests
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not (xla or faults or ecosystem or packaging or kubernetes or gpu or cuda_build)'

test-faults: install ## Run the long tests, most of which stop, hang, kill and cut off real processes
	$(BIN)/pytest --numprocesses 4 --dist worksteal -m 'faults and not long'

test-ecosystem: install build/torchtitan build/optimizers ## Test with torchrun, Accelerate, Lightning, Slurm and Chromium, and run the manual
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'ecosystem and not long'

test-long: install build/torchtitan build/optimizers build/oldest .venv-xla/installed .venv-newest/installed ## Run the slow cases for which CI has no time
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'long and not alone'
	$(BIN)/pytest -m 'long and alone'
	.venv-xla/bin/pytest --numprocesses 3 --dist worksteal -m 'torch and faults and not xla' \
		--ignore tests/e2e/test_training.py
	.venv-newest/bin/pytest --numprocesses 3 --dist worksteal -m torch tests/e2e/recovery
	$(BIN)/python tests/gpu/run.py --device cpu

test-packaging: install ## Install from a wheel and from git, on old and new Pythons, and run jobs
	PYTHON=$(BIN)/python tests/packaging/install_environments.sh
	$(BIN)/pytest --numprocesses 2 -m packaging

test-xla: .venv-xla/installed ## Run the torch_xla tests, and the short torch tests on torch 2.9
	.venv-xla/bin/pytest --numprocesses 3 --dist worksteal -m 'xla or (torch and not faults)' \
		--ignore tests/e2e/test_training.py

test-newest-torch: .venv-newest/installed ## Run the hooks' and the client's tests on the newest torch
	.venv-newest/bin/pytest --numprocesses 3 --dist worksteal -m torch \
		$(addprefix tests/,hooks client snapshots e2e/snapshots e2e/stalls)

test-cuda-build: .venv-cuda/installed ## Test the builds of torch and JAX for CUDA, with a stub of the driver
	.venv-cuda/bin/pytest --numprocesses 2 --dist worksteal tests/cuda_build tests/client -m 'not (xla or faults)'

test-kubernetes: install build/kubernetes/installed ## As root, build the images and apply deploy/ on a real Kubernetes
	tests/kubernetes/build_images.sh
	$(BIN)/pytest tests/kubernetes

test-gpu: ## Test on one GPU, in this Python and with no network, and write REPORT. DEVICE=cpu needs none.
	$(PYTHON) tests/gpu/run.py --device $(DEVICE) --report $(REPORT)

# Their generated code is old enough to run on any protobuf that we support.
gpu-wheels: ## Fetch into build/wheels what `make test-gpu` needs and a GPU image seldom has
	$(PYTHON) -m pip download --quiet --no-deps --dest build/wheels \
		grpcio-health-checking==1.62.3 grpcio-reflection==1.62.3 cryptography
	set -e; for version in 3.10 3.11 3.12 3.13; do $(PYTHON) -m pip download --quiet --no-deps \
		--dest build/wheels --only-binary :all: --python-version $$version xxhash cffi; done

chaos: test-long build/trl ## Simulate 100,000 fault schedules, then inject faults and stalls into real training
	$(BIN)/python -m tests.simulation.schedules 100000
	$(BIN)/python -m tests.chaos.run 300
	$(BIN)/python -m tests.chaos.stalls 100
	$(BIN)/python -m tests.chaos.snapshots.run 56
	$(BIN)/python -m tests.chaos.libraries.run

demo: install ## Kill a worker of an unmodified Trainer, then a worker and a host of FSDP2, and go on from memory
	$(BIN)/python examples/demo_trainer.py
	$(BIN)/python examples/demo.py

bench: install build/torchtitan build/trl build/peers ## Measure all that docs/performance.md reports
	set -e; for name in goodput silent_host launch launch_jax first_step stacks libraries overhead watching \
		groups rendezvous scale tcp_store placement failover memory snapshots copies compiling disk ssh; \
		do $(BIN)/python -m benchmarks.$$name; done
	$(BIN)/meshrun --standalone benchmarks/workers/step.py
	$(BIN)/pip install --quiet matplotlib
	$(BIN)/python -m benchmarks.chart docs/goodput.svg

reference: install ## Write docs/cli.md and docs/api.md from the code
	$(BIN)/python -m tests.docs.reference

protos: .venv-protoc/installed ## Generate code from the .proto files
	rm -f protos/meshcoord_protocol/v1/*_pb2*
	$(call protoc,python,grpc_python,protos)

protos-fresh: .venv-protoc/installed ## Fail if the generated code is stale
	@set -e; fresh=$$(mktemp -d); trap 'rm -r $$fresh' EXIT; $(call protoc,python,grpc_python,$$fresh); \
	diff -r -x '*.proto' -x '*.pyi' -x '__*' protos/meshcoord_protocol/v1 $$fresh/meshcoord_protocol/v1 \
	|| { echo 'The generated code is stale: run make protos.'; exit 1; }

clean: ## Remove the environments and caches
	rm -rf .venv .venv-cuda .venv-newest .venv-protoc .venv-xla build .hypothesis .*_cache

# Only mypy reads them.
$(STUBS) &: $(PROTOS) .venv-protoc/installed
	$(call protoc,mypy,mypy_grpc,quiet:protos)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Apart from .venv, where triton would change what torch imports. The rest of its needs are there.
build/torchtitan: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@/site-packages torchtitan==0.2.2 triton \
		tyro docstring-parser typeguard tomli einops pillow tensorboard

# Apart from .venv, where Trainer and Accelerate would import them.
build/optimizers: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ deepspeed==0.20.4 torchao==0.18.0 \
		einops hjson py-cpuinfo
	$(BIN)/pip install --quiet --target $@ pydantic

# The oldest releases that --snapshots supports.
build/oldest: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@/site-packages lightning==2.5.0 \
		transformers==5.3.0 huggingface-hub==1.33.0 tokenizers==0.22.2 accelerate==1.12.0 \
		kernels==0.12.3 httpx==0.28.1 httpcore==1.0.9

build/trl: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@/site-packages $(TRL)

build/kubernetes/installed: pyproject.toml tests/kubernetes/install.sh | .venv/installed
	tests/kubernetes/install.sh

# The launchers beside which `make bench` measures goodput. They use the torch of .venv.
build/peers: | .venv/installed
	$(BIN)/pip install --quiet --target $@ defusedxml deprecated kubernetes tornado \
		opentelemetry-sdk==1.39.0 opentelemetry-exporter-otlp-proto-http==1.39.0
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ \
		dlrover==0.6.1 nvidia-resiliency-ext==0.4.1 torchft==0.2.0

# torch_xla needs torch 2.9, and so an environment of its own. conda-forge has a CPU build of that;
# without micromamba, pip takes the CUDA build, which is several times the size.
.venv-xla/installed: pyproject.toml
	test -x .venv-xla/bin/pip || if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix ./.venv-xla --channel conda-forge \
			python=3.11 'pytorch-cpu=2.9' numpy pip; \
	else $(PYTHON) -m venv .venv-xla; fi
	.venv-xla/bin/pip install --quiet 'torch==2.9.*' torch-xla==2.9.0 --editable '.[test]'
	touch $@

# It has only a build for CUDA, which is 6 GB.
.venv-newest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --editable '.[test-newest-torch]'
	touch $@

# What the README has a user install, and libraries whose imports might start the driver. It is 7 GB.
.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --editable '.[torch,test]' 'jax[cuda13]==0.10.2' \
		accelerate==1.16.0 flax==0.12.8 lightning==2.6.6 transformers==5.27.1 datasets
	.venv-cuda/bin/pip install --quiet --no-deps $(TRL) bitsandbytes==0.51.0 deepspeed==0.20.4 torchao==0.18.0
	touch $@

# Code from this old generator runs on protobuf 4.25 and everything since. Code from a current one
# would force the newest protobuf on our users' training environments.
.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
	touch $@

protoc = PATH="$(CURDIR)/.venv-protoc/bin:$$PATH" python -m grpc_tools.protoc -I protos \
	--$(1)_out=$(3) --$(2)_out=$(3) $(PROTOS)
