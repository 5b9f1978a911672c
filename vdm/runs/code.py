"""Hashes the code that the user supplied, so that a run notices when it is edited."""

import ast
import hashlib
import importlib.machinery
import inspect
import site
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vdm.config import plugins
from vdm.config.keys import Key
from vdm.config.layering import flatten
from vdm.runs.identity import BYTECODE

_NOT_THE_USERS = (
    Path(__file__).parents[1],
    *map(Path, [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]),
)


def hashes(config: Mapping[str, Any], schema: Mapping[str, Key], task: type) -> dict[str, str]:
    """Returns for each key a hash of the file that it names, with the user's modules it imports."""
    found = {}
    for name, value in flatten(config, schema).items():
        # A file that is gone is not in use: whatever builds that part has said so already.
        if (
            schema[name].is_part
            and plugins.is_user_code(value)
            and plugins.split(value)[0].exists()
        ):
            found[name] = _digest(_with_imports(plugins.split(value)[0]))
    if config["task"].startswith("<"):
        try:
            found["task"] = _digest([inspect.getsource(task).encode()])
        except (OSError, TypeError):
            # A class from a notebook or the prompt has no source, but its methods have bytecode.
            methods = filter(inspect.isfunction, vars(task).values())
            found[BYTECODE] = _digest([_bytecode(method.__code__) for method in methods])
    return found


def _bytecode(code: types.CodeType) -> bytes:
    """Leaves out the names of files and the numbers of lines, which change with each cell."""
    constants = [
        _bytecode(x) if inspect.iscode(x) else sorted(x, key=repr) if type(x) is frozenset else x
        for x in code.co_consts
    ]
    return code.co_code + ascii([code.co_names, constants]).encode()


def _digest(sources: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def _with_imports(file: Path) -> list[bytes]:
    """Read from the source: which modules are loaded depends on what else has run."""
    queue, sources = [(file, "")], []
    for path, package in queue:
        sources.append(path.read_bytes())
        for name in _imported_names(sources[-1], package):
            queue += [module for module in _own_modules(name) if module not in queue]
    return sources


def _imported_names(source: bytes, package: str) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += [".".join(filter(None, (above, node.module, a.name))) for a in node.names]
    return names


def _own_modules(name: str) -> list[tuple[Path, str]]:
    """The file and the package of each module along a dotted name, without importing any."""
    modules, folders, parts = [], None, name.split(".")
    for depth, part in enumerate(parts):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            break
        folders = list(spec.submodule_search_locations or ())
        if spec.origin and (path := Path(spec.origin)).suffix == ".py":
            if any(map(path.is_relative_to, _NOT_THE_USERS)):
                break
            modules.append((path, ".".join(parts[: depth + bool(folders)])))
    return modules
