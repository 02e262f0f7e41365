PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
RELEASED := $(VENV)/released
export PATH := $(CURDIR)/$(BIN):$(PATH)
NATIVE := $(wildcard _native/*/*.pyx _native/*/*.pxd _native/*/*.h)

.PHONY: help build demo servers test lint types bench dist clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' Makefile

build: $(VENV)/.built ## Compile the core and install the checkout into .venv

demo: build $(VENV)/.group-demo ## Run the scan service under gunicorn and watch the guard work
	$(BIN)/python -m examples.scan_service.demo
	$(BIN)/python -m benchmarks.avalanche.demo

.PHONY: demo-fleet
demo-fleet: build servers $(VENV)/.group-demo-fleet ## Run it as three hosts, with Redis and ZooKeeper
	$(BIN)/python -m examples.scan_service.fleet_demo

servers: $(VENV)/.made ## Find the servers that the tests start, or unpack them in .venv
	@scripts/provide-server usr/bin/redis-server redis-server redis-tools
	@scripts/provide-server usr/sbin/nutcracker nutcracker
	@scripts/provide-server 'usr/lib/jvm/*/bin/java' default-jre-headless
	@scripts/provide-server usr/share/java/zookeeper.jar libzookeeper-java
	@scripts/provide-server usr/bin/openssl openssl
	@scripts/provide-server usr/bin/curl curl

test: build servers $(RELEASED)/.made $(VENV)/.group-test ## Run the tests; ARGS are passed to pytest
	$(BIN)/python -m pytest $(ARGS)

# These need no server, but build packages, kill workers or start many interpreters.
SLOW_TESTS := examples $(patsubst %,project/test_%.py,docs packaging site) soak testing runtime \
    native/shm/test_chaos.py native/shm/test_daemons.py

.PHONY: check
check: lint types $(VENV)/.group-test ## Run lint, types and the quick tests: for use between steps
	$(BIN)/python -m pytest -q -n auto -m "not servers" $(SLOW_TESTS:%=--ignore=tests/%) $(ARGS)

# Those that meet the libraries. Quart needs Flask 3. Old Starlette's BaseHTTPMiddleware erases the
# context of an error, which is all that links it to a refusal that it quotes.
OLDEST_TESTS := tests/clients tests/config tests/control/zookeeper tests/redis tests/middleware \
    --ignore=tests/middleware/servers --ignore=tests/middleware/conformance \
    --ignore=tests/middleware/core/test_drain.py \
    --ignore-glob='*/test_servers.py' -k 'not quart and not fastapi_with_middleware-quoted'

.PHONY: test-oldest
test-oldest: build servers $(RELEASED)/.made $(OLDEST)/.made ## Test with the oldest versions that we declare
	$(OLDEST)/bin/python -m pytest $(or $(ARGS),$(OLDEST_TESTS))

# A copy of the package and the tests, around a core of its own. Cython's free lists and Python's
# allocator would hide a use after free. Leaks are for tests/native/test_leaks.py to find.
SANITIZED := build/sanitize
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
# ASan must find the C++ library when it starts, or an exception in any C++ module crashes it.
ASAN_RUNTIME = $(shell gcc -print-file-name=libasan.so) libstdc++.so.6
ASAN := detect_leaks=0:allocator_may_return_null=1:malloc_context_size=6:quarantine_size_mb=32
# Not under gevent, whose copying of stacks looks like a fault.
SANITIZE_TESTS := tests/native tests/middleware tests/overload tests/quotas \
    tests/semaphore/test_slots.py $(patsubst %,tests/chains/test_%.py,breakers deadlines) \
    tests/control/test_*.py \
    $(patsubst %,tests/breaker/test_%.py,breaker decorators long_calls) \
    $(patsubst %,tests/guard/test_%.py,guard limits reset) tests/test_limiter.py tests/test_metrics.py \
    $(patsubst %,tests/redis/test_%.py,api bucket leases debits gate_debits inexact_fleet) tests/redis/junk \
    tests/cli/test_explain.py tests/cli/test_top_keys.py \
    tests/upgrade/test_host.py --ignore=tests/native/shm/test_chaos.py \
    --ignore=tests/middleware/servers --ignore=tests/middleware/conformance \
    tests/config --ignore-glob='*/test_servers.py' --ignore=tests/native/test_stubs.py \
    --ignore=tests/middleware/test_gevent.py -k 'not test_check_finds_a_lost_object and not greenlet'

.PHONY: sanitize
sanitize: build servers $(RELEASED)/.made $(VENV)/.group-test ## Test a core built with gcc's ASan and UBSan
	rm -rf $(SANITIZED)
	CC=gcc PYGUARD_DEBUG=1 CFLAGS="$(SANITIZERS) -DCYTHON_USE_FREELISTS=0" LDFLAGS="$(SANITIZERS)" \
	    $(BIN)/python setup.py --quiet build --build-base $(SANITIZED) --build-lib $(SANITIZED)
	cp -R pyproject.toml benchmarks docs examples tests $(SANITIZED)
	cd $(SANITIZED) && LD_PRELOAD="$(ASAN_RUNTIME)" PYTHONMALLOC=malloc \
	    ASAN_OPTIONS=$(ASAN) UBSAN_OPTIONS=print_stacktrace=1 \
	    $(CURDIR)/$(BIN)/python -m pytest --capture=sys $(or $(ARGS),$(SANITIZE_TESTS))

.PHONY: soak
soak: build servers $(RELEASED)/.made $(VENV)/.group-test ## Run fleets under random faults for ten minutes
	$(BIN)/python -m tests.soak $(ARGS)

lint: $(VENV)/.group-lint ## Run ruff and cython-lint on all code
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint _native/*/*.pyx _native/*/*.pxd

# These tools cannot follow package_dir, so they are given the packages as the wheel lays them out.
types: build $(VENV)/.group-lint ## Run mypy --strict and import-linter on the source
	rm -rf build/typed
	$(BIN)/python setup.py --quiet build_py --build-lib build/typed
	cd build/typed && ../../$(BIN)/mypy --strict --config-file ../../pyproject.toml --cache-dir ../mypy pyguard
	for stub in build/typed/pyguard/_native/*/*.pyi; do mv $$stub $${stub%i}; done
	cd build/typed && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

# -W fails on any warning, such as a broken link. -E reads every page again, to check its links.
.PHONY: docs
docs: build $(VENV)/.group-docs ## Build the manual as a site in build/site
	$(BIN)/sphinx-build -q -W -E -c docs -d build/doctrees . build/site
	@echo "Open build/site/index.html"

bench: build servers $(VENV)/.group-bench ## Measure pyguard beside its peers
	@scripts/provide-server usr/bin/wrk wrk
	$(BIN)/python -m pytest -o testpaths=benchmarks $(ARGS)

.PHONY: avalanche
avalanche: build $(VENV)/.group-avalanche ## Overload a service, bare and guarded; ARGS picks scenes
	@scripts/provide-server usr/bin/redis-server redis-server redis-tools
	@scripts/provide-server usr/bin/openssl openssl
	$(BIN)/python -m benchmarks.avalanche $(ARGS)

dist: $(VENV)/.group-test ## Build an sdist and a wheel in dist/
	$(BIN)/python -m build

.PHONY: wheels
wheels: $(VENV)/.group-wheels ## Build, audit and test the wheels of every platform, or those in ARGS
	$(BIN)/python -m scripts.wheels $(ARGS)

clean: ## Remove everything that make has made
	rm -rf $(VENV) build dist *.egg-info _native/*.so

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

# It holds only the old versions. Behind them it finds the compiled core and the tools of .venv.
SITE := import sysconfig; print(sysconfig.get_path("purelib"))
$(OLDEST)/.made: scripts/oldest-requirements $(VENV)/.group-test
	$(BIN)/python -m venv --clear --without-pip $(OLDEST)
	$(BIN)/python scripts/oldest-requirements > $(OLDEST)/requirements.txt
	$(BIN)/pip --python $(OLDEST) install --quiet --requirement $(OLDEST)/requirements.txt
	ln -s ../servers ../released $(OLDEST)
	ln -s ../../bin/uwsgi $(OLDEST)/bin
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE)')')" \
	    > "$$($(OLDEST)/bin/python -c '$(SITE)')/newest.pth"
	touch $@

# The last release, which the upgrade tests run beside this checkout. It needs the git history.
RELEASED_COMMIT := 3b2f57a
$(RELEASED)/.made: $(VENV)/.group-build
	rm -rf $(RELEASED) build/released && mkdir -p build/released
	git archive $(RELEASED_COMMIT) | tar -x -C build/released
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --target $(RELEASED) build/released
	mv build/released $(RELEASED)/source
	touch $@

.PRECIOUS: $(VENV)/.group-%
$(VENV)/.group-%: pyproject.toml $(VENV)/.made
	$(BIN)/pip install --quiet --group $*
	touch $@

$(VENV)/.built: setup.py $(NATIVE) $(VENV)/.group-build
	@echo "Compiling the core"
	@PYTHONWARNINGS="ignore:Editable installation" \
	    $(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@
