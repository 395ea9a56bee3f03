BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-ray lint bench flower protocol

demo: $(READY)
	$(BIN)/fedexec demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-ray: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps -r requirements-ray.txt
	$(BIN)/python -m tests.service.on_ray

bench: $(READY)
	$(BIN)/python -m benchmarks.compare $(ARGS)

# Flower, for `make bench`. Its protobuf is newer than TensorFlow asks for, hence --no-deps.
flower: $(READY)
	$(BIN)/python -m venv .venv-flower
	.venv-flower/bin/python -m pip install --quiet --no-deps -r benchmarks/compare/flower-requirements.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run after editing protocol.proto. The generated module is committed.
protocol: $(READY)
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. fedexec/transport/protocol.proto

$(READY): requirements.txt setup.py
	test -x $(BIN)/python || { python=$$(sh scripts/find-python) && "$$python" -m venv .venv; }
	$(BIN)/python -m pip install --quiet --no-deps -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
