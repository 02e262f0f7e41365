"""The example of the release that this worker runs."""

from importlib import import_module

from tests.soak.service import SLOTS, choose_release

choose_release()
example = import_module("examples.scan_service.app")
engine_client = import_module("examples.scan_service.engine_client")
guard = example.guard
semaphore = guard.semaphore("soak", SLOTS) if hasattr(guard, "semaphore") else None
