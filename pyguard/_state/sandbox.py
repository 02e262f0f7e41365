import importlib


def name_inside(guard: str, state_dir: str | None) -> object:
    return importlib.import_module("pyguard._startup").sandbox_name(guard, state_dir, ())
