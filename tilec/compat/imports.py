"""Answers `import triton` with tilec, for chosen importers only.

`sys.modules` has one entry for everyone, and PyTorch needs the real Triton there. So this wraps the functions that
import, which can see who is asking.
"""

import builtins
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilec import config
from tilec.errors import Error

_packages: set[str] = set()


def install(packages: Iterable[str], version: str | None = None) -> None:
    """From now on, `import triton` gives tilec inside these packages or modules, and nowhere else.

    Call it before they import Triton. "__main__" names the running script. `version` is what
    `triton.__version__` says, for packages that act on it.
    """
    names = {packages} if isinstance(packages, str) else set(packages)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise Error(f"packages are named as in an import statement, such as 'liger_kernel', not {name!r}")
        if name.partition(".")[0] in ("triton", "tilec"):
            raise Error(f"install takes the packages whose kernels tilec should run, and {name} cannot be one")
    if version is not None and not (isinstance(version, str) and re.match(r"\d+\.\d+", version)):
        raise Error(f"version must be a string such as '3.6.0', not {version!r}")
    if "__main__" in names:
        names.add("__mp_main__")  # The script's name in a worker that `multiprocessing` has spawned.
    for name, module in list(sys.modules.items()):
        if _is_within(name, names - _packages) and any(map(_is_real_triton, vars(module).values())):
            raise Error(f"{name} has imported Triton already; call tilec.compat.install before that")
    _packages.update(names)
    config.stands_in = True
    if version is not None:
        vars(_triton())["__version__"] = version
    _wrap_the_importers()


def install_from_environment() -> None:
    """Importing tilec calls this, and Python imports an installed tilec at start-up if the variable is set."""
    install(config.compat_packages())


def _triton() -> ModuleType:
    """Loaded late, so that a process which never imports Triton pays nothing."""
    from tilec.compat.namespace import TRITON

    return TRITON


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def _is_real_triton(value: object) -> bool:
    return type(value) is ModuleType and _names_triton(value.__name__)


def _names_triton(name: object) -> bool:
    return isinstance(name, str) and (name == "triton" or name.startswith("triton."))


def _is_chosen(importer: Mapping[str, Any]) -> bool:
    return _is_within(str(importer.get("__name__")), _packages)


def _find(name: str) -> ModuleType | None:
    module: Any = _triton()
    for part in name.split(".")[1:]:
        module = getattr(module, part, None)
        if not isinstance(module, ModuleType):
            return None
    return module  # type: ignore[no-any-return]


def _load(name: str) -> ModuleType:
    if module := _find(name):
        return module
    for part, language in (("gluon", "Gluon"), ("experimental", "Gluon"), ("tlx", "TLX")):
        if part in name.split("."):
            message = (
                f"tilec, which stands in for Triton here, does not compile {language}; leave this module to Triton"
            )
            raise ModuleNotFoundError(message, name=name)
    raise ModuleNotFoundError(f"No module named {name!r} in tilec, which stands in for Triton here", name=name)


@functools.cache
def _wrap_the_importers() -> None:
    plain_import: Callable[..., ModuleType] = builtins.__import__
    plain_import_module, plain_find_spec = importlib.import_module, importlib.util.find_spec

    @functools.wraps(plain_import)
    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> ModuleType:
        if level == 0 and _names_triton(name) and _is_chosen(globals or sys._getframe(1).f_globals):
            module = _load(f"{name}.tlx" if "tlx" in (fromlist or ()) else name)
            return module if fromlist else _triton()
        return plain_import(name, globals, locals, fromlist, level)

    @functools.wraps(plain_import_module)
    def import_module(name: str, package: str | None = None) -> ModuleType:
        if _names_triton(name) and _is_chosen(sys._getframe(1).f_globals):
            return _load(name)
        return plain_import_module(name, package)

    @functools.wraps(plain_find_spec)
    def find_spec(name: str, package: str | None = None) -> ModuleSpec | None:
        if _names_triton(name) and _is_chosen(sys._getframe(1).f_globals):
            return ModuleSpec(name, None) if _find(name) else None
        return plain_find_spec(name, package)

    builtins.__import__, importlib.import_module, importlib.util.find_spec = import_, import_module, find_spec
