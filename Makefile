# Every target does its own set-up, inside the checkout.
PYTHON ?= python3
BIN := .venv/bin
IMAGE ?= kvpick:0.1.0
BUILDER ?= docker

.PHONY: demo test lint format bench bench-setup soak side-by-side fuzz image pins clean

demo: .venv/.installed
	$(BIN)/kvpick demo

# Tests start many pickers, and each would compile the source again where Python is told to write no bytecode.
test: .venv/.installed .tools/.installed
	$(BIN)/python -m compileall -q extproc
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: bench-setup
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.pick_cost
	$(BIN)/python -m benchmarks.disturbance
	$(BIN)/python -m benchmarks.stalls
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.following
	$(BIN)/python -m benchmarks.large_pool
	$(BIN)/python -m benchmarks.overload
	$(BIN)/python -m benchmarks.sharing
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.fleet $(addprefix --trace ,$(TRACES))

bench-setup: .venv/.installed .tools/.installed .tools/peer/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[bench]'

soak: .venv/.installed .tools/.installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

side-by-side: .venv/.installed .tools/.installed
	$(BIN)/python -m benchmarks.side_by_side $(REV)

fuzz: .venv/.installed
	$(BIN)/pytest -n 2 --timeout 0 --hypothesis-profile long tests/fuzz $(ARGS)

image:
	$(BUILDER) build $(if $(BASE),--build-arg BASE=$(BASE)) $(ARGS) --tag $(IMAGE) .

pins: .venv/.installed
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml > constraints.txt

clean:
	rm -rf .venv .tools

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[proxy,otel,dev]'
	touch $@

.tools/.installed: tools/programs.txt | .venv/.installed
	$(BIN)/python tools/install_programs.py tools/programs.txt .tools
	touch $@

.tools/peer/.installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .tools/peer
	.tools/peer/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@
