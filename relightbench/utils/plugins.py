"""Loads a user's or a package's objects by name, and hashes their source code."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path
from typing import Any, NamedTuple

from relightbench.errors import RelightbenchError
from relightbench.utils.hashing import hash_bytes

_LIBRARY_DIRECTORIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
# A run must stay valid after an upgrade, so these packages are never hashed.
_BUILTIN_PACKAGES = ("relightbench", "relightbench_baselines")


class _SourceFile(NamedTuple):
    path: Path
    import_root: Path  # the entry of `sys.path` that contains its top-level package


@cache
def get_entry_points(group: str) -> EntryPoints:
    """Return the installed entry points of `group`."""
    return entry_points(group=group)


def load_plugin(name: str, group: str = "") -> Any:
    """Import and return an object.

    Args:
        name: An entry point of `group`, or `module:name` in the working directory or `sys.path`.
        group: The entry-point group, if any.

    Raises:
        RelightbenchError: `name` is unknown or cannot be imported.
    """
    if group and name in get_entry_points(group).names:
        entry_point = get_entry_points(group)[name]
    elif ":" in name and EntryPoint.pattern.match(name):
        entry_point = EntryPoint(name, name, group)
        if str(Path.cwd()) not in sys.path:  # An installed command does not search there.
            sys.path.append(str(Path.cwd()))
    else:
        choices = f"one of {', '.join(sorted(get_entry_points(group).names))}, or " if group else ""
        raise RelightbenchError(f"{name} is not known. Give {choices}your own as module:name.")
    try:
        return entry_point.load()
    except (ImportError, AttributeError) as error:
        raise RelightbenchError(f"cannot load {name}: {error}") from error


def _find_source_file(module_name: str) -> _SourceFile | None:
    if module_name not in sys.modules or module_name.partition(".")[0] in _BUILTIN_PACKAGES:
        return None
    with suppress(TypeError, OSError):  # Built-in and notebook modules have no file.
        path = Path(inspect.getfile(sys.modules[module_name])).resolve()
        depth = module_name.count(".") + (1 if path.name == "__init__.py" else 0)
        if path.suffix == ".py" and path.exists():
            return _SourceFile(path, path.parents[depth])
    return None


def _iter_import_candidates(tree: ast.AST, source: _SourceFile) -> Iterator[Path]:
    """Yield every path that an import statement in `tree`, at any depth, could refer to."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        prefix = getattr(node, "module", None) or ""
        search_directories = (
            source.path.parents[level - 1 : level]
            if level
            else (source.import_root, source.path.parent)
        )
        for alias in node.names:
            parts = list(filter(None, f"{prefix}.{alias.name}".split(".")))
            if not level and parts[0] in _BUILTIN_PACKAGES:
                continue
            for directory in search_directories:
                for length in range(1, len(parts) + 1):
                    module_path = directory.joinpath(*parts[:length])
                    yield module_path.with_name(f"{module_path.name}.py")
                    yield module_path / "__init__.py"


def _is_library_path(path: Path) -> bool:
    return any(path.is_relative_to(directory.resolve()) for directory in _LIBRARY_DIRECTORIES)


def is_library_module(module_name: str) -> bool:
    """Return whether a loaded module is built in, in the standard library, or in site-packages."""
    file_name = getattr(sys.modules.get(module_name), "__file__", None)
    if file_name is None:
        return module_name in sys.builtin_module_names
    return _is_library_path(Path(file_name).resolve())


def find_source_files(plugin: object, *module_names: str) -> dict[str, Path]:
    """Find the file that defines `plugin`, those of `module_names`, and their local imports.

    Installed libraries, other than the package of `plugin`, are left out.

    Returns:
        Each file by its path relative to its import root, sorted by that path.
    """
    plugin_module = getattr(plugin, "__module__", None) or ""
    plugin_source = _find_source_file(plugin_module)
    package = plugin_source.import_root / plugin_module.partition(".")[0] if plugin_source else None
    pending = list(filter(None, [*map(_find_source_file, set(module_names)), plugin_source]))
    paths: dict[str, Path] = {}
    while pending:
        path, root = source = pending.pop()
        is_plugin = source == plugin_source or (package and path.is_relative_to(package))
        name = path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
        if name in paths or not path.is_file() or (_is_library_path(path) and not is_plugin):
            continue
        with suppress(SyntaxError):  # Such a file was never imported.
            tree = ast.parse(path.read_bytes())
            paths[name] = path
            pending += [_SourceFile(path, root) for path in _iter_import_candidates(tree, source)]
    return dict(sorted(paths.items()))


def hash_source_files(plugin: object, *module_names: str) -> dict[str, str]:
    """Return a hash, blind to comments and formatting, for each result of `find_source_files`."""
    return {
        name: hash_bytes(ast.unparse(ast.parse(path.read_bytes())).encode())[:16]
        for name, path in find_source_files(plugin, *module_names).items()
    }
