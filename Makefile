BIN := .venv/bin
READY := .venv/.ready
# TFF's and tensorflow-privacy's wheels, which the build packs.
WHEELS := .venv/wheels
# The environment that the first release made, with TensorFlow 2.14 and an installed TFF.
OLD := .venv-2.14
OLD_TESTS := tests/compat/test_adaptations.py tests/graphs tests/data/test_formats.py \
	tests/learning/test_fed_avg.py tests/learning/test_checkpoints.py \
	tests/security/test_fingerprints.py tests/security/test_tls.py
INSTALL := -m pip install --quiet --no-deps
export FEDEXEC_WHEELS ?= $(CURDIR)/$(WHEELS)

.PHONY: demo test test-slow test-ray lint bench flower pfl protocol

demo: $(READY)
	$(BIN)/fedexec demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: $(READY) $(OLD)/.ready
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow
	PYTHONPATH=$(CURDIR) $(OLD)/bin/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(OLD_TESTS)

test-ray: $(READY)
	$(BIN)/python $(INSTALL) -r requirements/ray.txt
	$(BIN)/python -m tests.clusters.on_ray

bench: $(READY)
	$(BIN)/python -m benchmarks.compare $(ARGS)

# Flower, for `make bench`. It needs an older protobuf and Ray than we do.
flower: $(READY)
	$(BIN)/python -m venv .venv-flower
	.venv-flower/bin/python $(INSTALL) -r requirements/flower.txt

# pfl-research, for `make bench`. It needs Python 3.12 or older.
pfl:
	python=$$(sh scripts/find-python 3.12 3.11) && "$$python" -m venv .venv-pfl
	.venv-pfl/bin/python $(INSTALL) -r requirements/pfl.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run after editing protocol.proto, and commit the result. setup.py must ask for a protobuf that is
# at least as new as the module's header says.
protocol: $(READY)
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. fedexec/transport/streaming/protocol.proto

$(READY): requirements/current.txt setup.py bundling/build_backend.py $(wildcard bundling/installed/*.p*)
	test -x $(BIN)/python || { python=$$(sh scripts/find-python 3.13 3.12 3.11) && "$$python" -m venv .venv; }
	$(BIN)/python $(INSTALL) -r requirements/current.txt
	$(BIN)/python bundling/build_backend.py $(WHEELS)
	$(BIN)/python $(INSTALL) --no-build-isolation --editable .
	$(BIN)/python scripts/unpack-worker-binary.py $(WHEELS)/tensorflow_federated-*.whl
	touch $@

$(OLD)/.ready: requirements/tensorflow-2.14.txt
	test -x $(OLD)/bin/python || { python=$$(PYTHON=$(OLD_PYTHON) sh scripts/find-python 3.11) && "$$python" -m venv $(OLD); }
	$(OLD)/bin/python $(INSTALL) -r $<
	touch $@
