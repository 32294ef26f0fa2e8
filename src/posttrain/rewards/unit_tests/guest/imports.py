"""Imports in the tests' process. A module of the code under test is loaded in the code's process, never here."""

# ruff: noqa: PTH100, PTH108, PTH109, PTH110, PTH113, PTH116, PTH118, PTH123  (paths cross as text)

from __future__ import annotations

import ast
import builtins
import importlib
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from types import ModuleType
from typing import Any, NoReturn

from .bridge import Handle
from .checks import counting_checks, protecting_arguments
from .code_link import CodeLink
from .folders import CODE_USER, TESTS_TEMP, is_inside, is_test_file, laid_out_at

_SPAWNING = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
_USUAL_ALIASES = {"np": "numpy", "pd": "pandas"}


class Importer:
    """Decides whose each file in the working folder is. It goes first on `sys.meta_path`."""

    def __init__(self, job: dict[str, Any], link: CodeLink, refuse: Callable[[str], NoReturn]) -> None:
        self._job, self._link, self._refuse, self._root = job, link, refuse, os.getcwd()
        self._hidden, self._changed = set(job["hidden"]), set(job["changed"])
        self._links = list(filter(os.path.islink, self._changed))
        self._libraries_inside = [folder for folder in job["libraries"] if is_inside(folder, self._root)]
        self._words: set[str] = set()  # of the tests that were loaded so far
        self._used_as_modules: set[str] = set()
        self._called: set[str] = set()
        self._code_texts: set[bytes] = set()  # of the code's files that the tests have opened
        self._tainted: set[str] = set()
        self._is_auditing = False
        self._started = laid_out_at()
        self._solution: ModuleType | None = None
        self.loaded: list[ModuleType] = []

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        execute = SourceFileLoader.exec_module

        # In the class, since tests may also load a file by its path.
        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            if self._name_of(loader.path) is None:
                execute(loader, module)
            else:
                self._execute(module, os.path.abspath(loader.path))

        SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
        sys.addaudithook(self._audit)

    def is_code(self, path: str) -> bool:
        if (name := self._name_of(path)) is None or name in self._hidden:
            return False
        if self._job["is_agent"]:
            return name in self._changed or not is_test_file(name)
        package = self._job["solution"].partition("/")[0]
        return name in self._changed or (is_inside(name, package) and not is_test_file(name))

    def run(self, module: ModuleType, source: str | bytes, path: str, sees_solution: bool) -> None:
        """Runs a module of the tests."""
        tree = ast.parse(source, path)
        self._words.update(re.findall(r"\w+", source if isinstance(source, str) else source.decode(errors="replace")))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                self._used_as_modules.add(node.value.id)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                self._called.add(node.func.id)
        if sees_solution:
            vars(module)["__builtins__"] = names = _Builtins(vars(builtins))
            names.find = self._unimported
            names.pop(self._job["entry_point"], None)
        self.loaded.append(module)
        exec(compile(counting_checks(protecting_arguments(tree))[0], path, "exec", dont_inherit=True), vars(module))

    def find_spec(self, name: str, folders: Any = None, target: Any = None) -> ModuleSpec | None:
        """The tests' own module comes first, and a module that an agent added comes last."""
        found = self._found(name, folders)
        if found is None or not any(map(self.is_code, _places(found))):
            return found
        searched = list(folders or sys.path)
        if own := self._own_spec(name, searched):
            return own
        if folders is None:
            first_part = (self._name_of(_places(found)[0]) or "").partition("/")[0]
            library = PathFinder.find_spec(name, [folder for folder in searched if self._name_of(folder) is None])
            is_declared = first_part in (*self._job["declared"], "__init__.py")
            if library and not is_declared:
                return library
            if not is_declared and name not in self._words:  # such as sitecustomize, or what a library tries to import
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if found.origin and found.has_location:
            found.loader = SourceFileLoader(name, found.origin)  # also for bytecode and extensions
        return found

    def _found(self, name: str, folders: Any) -> ModuleSpec | None:
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        return next(filter(None, (finder.find_spec(name, folders) for finder in finders)), None)

    def _own_spec(self, name: str, folders: list[str]) -> ModuleSpec | None:
        for stem in (os.path.join(folder, name.rpartition(".")[2]) for folder in folders):
            if (inside := self._name_of(stem)) is None:
                continue
            for path in (f"{stem}/__init__.py", f"{stem}.py"):
                if os.path.isfile(path) and not self.is_code(path):
                    return spec_from_file_location(name, os.path.abspath(path))
            holds_tests = any(hidden.startswith(inside + "/") and hidden.endswith(".py") for hidden in self._hidden)
            if holds_tests and not os.path.isfile(f"{stem}/__init__.py"):
                package = ModuleSpec(name, None, is_package=True)
                package.submodule_search_locations = [os.path.abspath(stem)]
                return package
        return None

    def _name_of(self, path: str) -> str | None:
        """Its path in the working folder, unless it lies elsewhere or belongs to Python."""
        for place in (os.path.abspath(path), os.path.realpath(path)):
            if is_inside(place, self._root):
                if any(is_inside(place, library) for library in self._libraries_inside):
                    return None
                # What lies behind an agent's link is the agent's, under whatever name.
                name = os.path.relpath(place, self._root)
                return next((link for link in self._links if is_inside(name, link)), name)
        return None

    def _execute(self, module: ModuleType, path: str) -> None:
        if not self.is_code(path):
            with open(path, "rb") as file:
                source = file.read()
            name = self._name_of(path) or ""
            return self.run(module, source, path, name in self._hidden or is_test_file(name))
        for_code = self._link.files.for_code
        folders = [for_code(os.path.abspath(folder)) for folder in sys.path if self._name_of(folder) is not None]
        handle = self._link.ask("load", module.__name__, for_code(path), folders)
        if not isinstance(handle, Handle):
            raise ImportError(f"{module.__name__} is no module")
        module.__class__ = self._stand_in_class(handle)
        vars(module).pop("__doc__", None)

    def _stand_in_class(self, handle: Handle) -> type:
        importer, link = self, self._link

        class StandIn(ModuleType):
            __doc__ = property(lambda module: handle.__doc__)

            def __getattr__(self, name: str) -> Any:
                if name == "__all__":
                    return importer._for_star_import(handle, sys._getframe(1).f_globals)
                full_name = f"{self.__name__}.{name}"
                if importer._own_spec(full_name, vars(self).get("__path__", [])):
                    return importlib.import_module(full_name)
                return link.attribute(handle, name)

            def __setattr__(self, name: str, value: Any) -> None:
                is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
                if name.startswith("__") or (is_submodule and name not in link.ask("names", handle)):
                    vars(self)[name] = value
                elif not is_submodule:
                    setattr(handle, name, value)

            def __delattr__(self, name: str) -> None:
                delattr(handle, name)

            def __dir__(self) -> list[str]:
                return [
                    name for name in link.ask("names", handle) if not name.lower().startswith(("test", "load_tests"))
                ]

        return StandIn

    def _for_star_import(self, handle: Handle, importing: dict[str, Any]) -> list[str]:
        """Only names that the tests use and do not have: the code's own `sorted` or `math` must not replace theirs."""
        names = [name for name in self._link.ask("names", handle) if name in self._words and not name.startswith("_")]
        for name in names:
            if name not in importing and (library := self._library(name)):
                importing[name] = library
        taken = {*importing, *vars(builtins)} - {self._job["entry_point"]}
        return [name for name in names if name not in taken]

    def _unimported(self, name: str) -> Any:
        """What a name means that the tests use without defining it. KeyError if nothing."""
        if library := self._library(name):
            return library
        solution = self._job["solution"]
        if solution.endswith(".py") and os.path.isfile(path := os.path.join(self._root, solution)):
            if self._solution is None:
                with redirect_stdout(io.StringIO()):  # a test that captures output did not ask for a usage example's
                    self._execute(module := ModuleType(solution[:-3].replace("/", ".")), path)
                self._solution = module
            with suppress(AttributeError):
                return getattr(self._solution, name)
        return vars(builtins)[name]

    def _library(self, name: str) -> ModuleType | None:
        """Tests that write `math.isclose` often count on the solution to have imported `math`."""
        if name not in self._used_as_modules or name in self._called or name == self._job["entry_point"]:
            return None
        name = _USUAL_ALIASES.get(name, name)
        spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
        if spec is None or any(self._name_of(place) is not None for place in _places(spec)):
            return None
        return importlib.import_module(name)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Ends tests that would run the code in this process in some other way, or with its privileges."""
        if event == "open" and isinstance(arguments[0], (str, os.PathLike)) and not self._is_auditing:
            self._note_opening(path := os.fsdecode(arguments[0]))
            if arguments[2] & os.O_TRUNC and os.path.lexists(path) and os.lstat(path).st_uid == CODE_USER:
                os.unlink(path)  # the code made it first, as it may in /tmp, and could change what the tests write
        elif event == "import" and arguments[1]:  # an extension
            self._note_opening(arguments[1])
        elif event == "compile" and self._code_texts and isinstance(arguments[0], (str, bytes)):
            source = arguments[0].encode(errors="replace") if isinstance(arguments[0], str) else arguments[0]
            if any(text and text in b"".join(source.split()) for text in self._code_texts):
                self._tainted.add(str(arguments[1]))
        elif event == "exec" and hasattr(arguments[0], "co_filename"):
            name = arguments[0].co_filename
            if name in self._tainted or (self.is_code(name) and os.path.isfile(name)):
                self._refuse("the tests run the code in their own process; they must import it instead")
        elif (
            event == "ctypes.dlopen" and os.path.exists(arguments[0] or "") and self.is_code(os.fsdecode(arguments[0]))
        ):
            self._refuse("the tests load the code into their own process with ctypes")
        elif event in ("os.exec", "os.posix_spawn") or (event == "import" and arguments[0] in _SPAWNING):
            self._refuse("the tests start a program that would have their privileges; they must use subprocess")

    def _note_opening(self, path: str) -> None:
        if not path.endswith((".py", ".pyc", ".pth", ".so")) or not os.path.isfile(path):
            return
        if self.is_code(path):
            self._is_auditing = True
            with open(path, "rb") as file:
                self._code_texts.add(b"".join(file.read().split()))
            self._is_auditing = False
        elif self._name_of(path) is None and not is_inside(os.path.abspath(path), TESTS_TEMP):
            status = os.stat(path)  # some images let every user write to their libraries
            if status.st_ctime_ns >= self._started and (status.st_uid == CODE_USER or status.st_mode & 0o002):
                self._link.lost(f"it wrote {path}")


class _Builtins(dict):
    """Not the tests' globals, where a runner would take the solution's own `test_...` functions for tests."""

    find: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.find(name)


def _places(spec: ModuleSpec) -> list[str]:
    return [spec.origin] if spec.origin and spec.has_location else list(spec.submodule_search_locations or ())
