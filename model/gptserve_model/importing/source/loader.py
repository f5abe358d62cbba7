"""Finds the user's own modules when their code imports them, and keeps them apart from this process's."""

import ast
import builtins
import importlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from gptserve_model.importing.source.execution import Execution, Overrides, SourceFile

IMPORT_LOCK = threading.RLock()  # A model that is being served may import while its next version is built.


class Project:
    """The folders around a source file that may hold the user's other modules, and the files read so far."""

    def __init__(self, source: Path) -> None:
        self.source, self._files = source, dict[Path, SourceFile]()
        self.top = next(folder for folder in source.parents if not (folder / "__init__.py").is_file())
        near = [self.top, source.parent, Path.cwd(), source.parent.parent]
        folders = dict.fromkeys([*near, *(folder / "src" for folder in near)])
        self._roots = [folder for folder in folders if not _holds_installed_packages(folder)]
        self.is_installed = self.top not in self._roots
        self._usual_path = list(sys.path)

    def file(self, path: Path) -> SourceFile:
        return self._files.setdefault(path, SourceFile(path))

    def find(self, name: str) -> tuple[ModuleSpec | None, bool]:
        """A top-level module, and whether it is the user's. Their code may have added to `sys.path`."""
        added = [folder for folder in sys.path if folder not in self._usual_path]
        # A package with no __init__.py shows where it begins only by the name that it is imported under.
        above = [folder.parent for folder in self.source.parents if folder.name == name]
        roots = [] if self.is_installed else [*self._roots, *above]
        spec = PathFinder.find_spec(name, [*added, *map(str, roots)])
        if spec is None or spec.origin is None:
            return spec, spec is not None and not PathFinder.find_spec(name, self._usual_path)
        path = Path(spec.origin).resolve()
        is_near = path.parents[spec.submodule_search_locations is not None] in roots
        return spec, is_near or (path.suffix == ".py" and self.file(path).is_script)


class UserCode(MetaPathFinder, Loader):
    """One run of a project's code. With `trusted`, a file that is no script is run whole."""

    def __init__(self, project: Project, overrides: Overrides, trusted: bool) -> None:
        self.files: list[SourceFile] = []  # These are in the order in which they finished.
        self._project, self._overrides, self._trusted = project, overrides, trusted
        self._names: set[str] = set()
        self._modules: dict[str, ModuleType] = {}

    @property
    def statements(self) -> list[ast.stmt]:
        return [statement for file in self.files for statement in file.statements]

    @contextmanager
    def importable(self) -> Iterator[None]:
        """The user's modules are in `sys.modules` only while this is open."""
        with IMPORT_LOCK:
            if self in sys.meta_path:
                yield
                return
            sys.meta_path.insert(0, self)
            sys.modules.update(self._modules)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._modules = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}

    def run(self, path: Path) -> ModuleType:
        """Imports the file under its own name if that is free, so that its package and pickles find it."""
        project = self._project
        name = ".".join(path.relative_to(project.top).with_suffix("").parts).removesuffix(".__init__")
        with self.importable():
            if project.is_installed:
                sys.path += [] if str(project.top) in sys.path else [str(project.top)]
                self.files.append(project.file(path))
                return importlib.import_module(name)
            package = name.partition(".")[0]
            is_free = package in self._names or package not in {*sys.modules, *sys.stdlib_module_names}
            if is_free and path.suffix == ".py" and "." not in path.stem:
                return importlib.import_module(name)
            module = ModuleType(f"users_{path.stem.replace('.', '_')}")
            module.__file__ = str(path)
            sys.modules[module.__name__] = module
            self._names.add(module.__name__)
            self.exec_module(module)
            return module

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if path is not None:
            spec, is_users = PathFinder.find_spec(name, path), name.rpartition(".")[0] in self._names
        else:
            spec, is_users = (None, False) if name in sys.stdlib_module_names else self._project.find(name)
        if spec is None or not is_users:
            return None
        self._names.add(name)
        if spec.origin and spec.origin.endswith(".py"):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file = self._project.file(Path(module.__file__ or "").resolve())
        execution = Execution(file, module, self._overrides, whole=self._trusted and not file.is_script)
        execution["__import__"] = self._import
        execution.run()
        self.files.append(file)

    def _import(self, *args: Any, **kwargs: Any) -> ModuleType:
        """A function may import one of the user's modules long after its file was run."""
        with self.importable():
            return builtins.__import__(*args, **kwargs)


def _holds_installed_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))
