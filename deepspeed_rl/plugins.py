"""Finds the files and the Python objects that a config names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError, suggest
from .seeds import derive_seed


def find_file(name: str, folder: Path, key: str) -> Path:
    """Looks in the working directory, then in the config's folder."""
    path = Path(name).expanduser()
    for candidate in path, folder / path:
        if candidate.is_file():
            return candidate
    places = " or ".join(dict.fromkeys(str(candidate.absolute()) for candidate in (path, folder / path)))
    raise InputError(f"{key}: there is no file at {places}. Check the path.")


def load_object(spec: str, folder: Path, key: str) -> Any:
    """`file.py:name` or `package.module:name`. An error in the user's own code keeps its traceback."""
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise InputError(f"{key}: write 'file.py:name' or 'package.module:name'; got {spec!r}.")
    module = _run_file(find_file(where, folder, key)) if where.endswith(".py") else _import(where, key)
    if not hasattr(module, name):
        known = [n for n, value in vars(module).items() if callable(value) and not n.startswith("_")]
        raise InputError(f"{key}: {where} has no {name!r}. {suggest(name, known) if known else 'Define it there.'}")
    return getattr(module, name)


def _import(name: str, key: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"{key}: there is no module {name!r}. Install it, or name a file as 'file.py:name'.") from None


def _run_file(path: Path) -> ModuleType:
    path = path.resolve()
    name = f"{path.stem}_{derive_seed(str(path)):x}"  # a user's math.py must not replace Python's
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
