"""Writes a launch's kernel and arguments as JSON, so that `rebuild` needs neither the program nor its packages.

None, booleans, numbers and strings stand for themselves. Any other value is a list that starts with its kind.
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

COMPILERS = ("tilec", "triton")
ALIGNMENT = 16
"""Bytes. No kernel is specialised on more."""

_PUBLIC_MODULES = [
    f"{compiler}{module}"
    for compiler in COMPILERS
    for module in (
        *(".language", ".language.math", ".language.extra.libdevice", ".language.extra.cuda.libdevice"),
        *(".language.extra.cuda", ".language.target_info", ".language.hopper", ".layout", ""),
    )
]
_JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug")
_NUMPY_NAMES = {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2", "bf16": "bfloat16", "int1": "bool"}
_NUMPY_NAMES |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}


class Unrecordable(Exception):
    pass


class Capture:
    """Of one launch. `jit_settings` has what tilec's kernels were decorated with, by their Python functions."""

    def __init__(self, jit_settings: Mapping[Any, dict[str, Any]]) -> None:
        self.functions: list[dict[str, Any]] = []
        self._jit_settings = jit_settings
        self._indices: dict[int, int] = {}
        self._arrays: list[tuple[int, int, int, dict[str, Any]]] = []
        self._open: set[int] = set()

    def value(self, value: Any, attributes: Collection[str] = ()) -> Any:
        """Of a module or a class, only `attributes` are kept."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if _is_a(value, "JITFunction", "ConstexprFunction") or isinstance(value, FunctionType):
            return _by_public_name(value) or self._function(value)
        if id(value) in self._open:
            raise Unrecordable(f"a {type(value).__name__} contains itself")
        self._open.add(id(value))
        try:
            return self._data(value, attributes)
        finally:
            self._open.remove(id(value))

    def place_arrays(self) -> None:
        """Gives each array a region and an offset in it. They keep alignments and overlaps, and no real address."""
        regions: list[list[int]] = []
        for low, high, _, _ in sorted(self._arrays, key=lambda array: array[:2]):
            if regions and low < regions[-1][1]:
                regions[-1][1] = max(regions[-1][1], high)
            else:
                regions.append([low, high])
        numbers: dict[int, int] = {}
        for low, _, address, array in self._arrays:
            start = max(start for start, _ in regions if start <= low)
            array.update(region=numbers.setdefault(start, len(numbers)), offset=address - start + start % ALIGNMENT)

    def _data(self, value: Any, attributes: Collection[str]) -> Any:
        if isinstance(value, enum.Enum):
            return ["member", self.value(type(value)), value.name]
        if isinstance(value, np.generic):
            return ["scalar", value.dtype.name, value.item()]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["call", self.value(type(value)), self._named(value._asdict().items())]
        for kind in (tuple, list, frozenset, set):
            if isinstance(value, kind):
                items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
                return [kind.__name__, [self.value(item, attributes) for item in items]]
        if isinstance(value, dict):
            return ["dict", [[self.value(key), self.value(item, attributes)] for key, item in value.items()]]
        if isinstance(value, ModuleType):
            if _package(value.__name__) in (*COMPILERS, "numpy", *sys.stdlib_module_names):
                return ["import", value.__name__, []]
            return ["module", value.__name__, self._attributes(value, attributes)]
        if isinstance(value, type):
            return _by_public_name(value) or self._class(value, attributes)
        if isinstance(value, np.dtype) or (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
            return ["dtype", str(value).removeprefix("torch.")]
        if hasattr(value, "data_ptr") or hasattr(value, "__array_interface__") or _is_on_gpu(value):
            return self._array(value)
        if _package(type(value).__module__) in COMPILERS:
            return self._of_compiler(value)
        if hasattr(value, "fn") and hasattr(value, "arg_names"):  # A package's subclass of an autotuner.
            return self.value(value.fn)
        if inspect.isbuiltin(value) or isinstance(value, np.ufunc):
            return ["import", getattr(value, "__module__", "numpy"), [value.__name__]]
        if hasattr(value, "__dict__") and not callable(value):
            return ["object", self._attributes(value, {*attributes, *vars(value)})]
        raise Unrecordable(f"a value of type {type(value).__name__} cannot be recorded")

    def _of_compiler(self, value: Any) -> Any:
        if _is_a(value, "constexpr"):
            return ["call", ["import", "tilec.language", ["constexpr"]], {"value": self.value(value.value)}]
        if _is_a(value, "TensorDescriptor"):
            fields = [(name, getattr(value, name)) for name in ("base", "shape", "strides", "block_shape", "padding")]
            return ["call", ["import", "tilec", ["TensorDescriptor"]], self._named(fields)]
        if hasattr(value, "is_ptr") and value.is_ptr():
            return [
                "call",
                ["import", "tilec.language", ["pointer_type"]],
                {"element_ty": self.value(value.element_ty)},
            ]
        if hasattr(value, "is_ptr"):
            name = str(value).replace("fp", "float").replace("bf", "bfloat")
            return ["import", "tilec.language", [name]]
        if hasattr(value, "fn") and hasattr(value, "arg_names"):  # An autotuner or a heuristic, called as a helper.
            return self.value(value.fn)
        if found := _by_public_name(value):
            return found
        if found := _by_public_name(type(value)):
            with contextlib.suppress(AttributeError):
                return ["call", found, self._named((name, getattr(value, name)) for name in _parameters(type(value)))]
        raise Unrecordable(f"{type(value).__module__}.{type(value).__name__} has no public constructor")

    def _class(self, kind: type, attributes: Collection[str]) -> Any:
        if issubclass(kind, enum.Enum):
            base = next((base.__name__ for base in (int, str) if issubclass(kind, base)), None)
            return ["enum", kind.__name__, base, self._named((k, v.value) for k, v in kind.__members__.items())]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", kind.__name__, list(kind._fields), self.value([*kind._field_defaults.values()])]
        if _package(kind.__module__) in ("numpy", "ml_dtypes", *sys.stdlib_module_names):
            return ["import", kind.__module__, [kind.__name__]]
        return ["module", kind.__name__, self._attributes(kind, attributes)]

    def _named(self, items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return {name: self.value(item) for name, item in items}

    def _attributes(self, owner: Any, attributes: Collection[str]) -> dict[str, Any]:
        """One that cannot be recorded is left out, which matters only if the kernel reads it."""
        found = {}
        for name in sorted(attributes):
            with contextlib.suppress(AttributeError, Unrecordable):
                item = vars(owner)[name] if name in vars(owner) else getattr(owner, name)
                found[name] = self.value(item.__func__ if isinstance(item, staticmethod) else item, attributes)
        return found

    def _function(self, value: Any) -> Any:
        if id(value) not in self._indices:
            plain = inspect.unwrap(getattr(value, "fn", value))
            if isinstance(value, FunctionType) and _package(plain.__module__) in (*COMPILERS, *sys.stdlib_module_names):
                return ["import", plain.__module__, [plain.__name__]]
            source, names, attributes = _parsed(_source_of(value, plain))
            self._indices[id(value)] = len(self.functions)
            self.functions.append(record := {"source": source, "names": {}})
            if _is_a(value, "JITFunction"):
                given = self._jit_settings.get(plain) or {name: getattr(value, name, None) for name in _JIT_SETTINGS}
                record["jit"] = self._named((name, given[name]) for name in _JIT_SETTINGS if given.get(name))
            record["defaults"] = self.value(plain.__defaults__)
            record["keyword_defaults"] = self.value(plain.__kwdefaults__)
            record["annotations"] = self._annotations(plain)
            for name, item in _outer_values(plain, names).items():
                with contextlib.suppress(Unrecordable):  # Replay reports the name, if the kernel reaches it.
                    record["names"][name] = self.value(item, attributes)
        return ["function", self._indices[id(value)]]

    def _annotations(self, plain: FunctionType) -> dict[str, Any]:
        """Those that mean something to a compiler: its own types, and text."""
        found = {}
        for name, annotation in plain.__annotations__.items():
            if isinstance(annotation, str) or _package(getattr(annotation, "__module__", None)) in COMPILERS:
                with contextlib.suppress(Unrecordable):
                    found[name] = self.value(annotation)
            elif "constexpr" in str(annotation):  # As in `tl.constexpr | None`.
                found[name] = "constexpr"
        return found

    def _array(self, value: Any) -> Any:
        if hasattr(value, "data_ptr"):
            tensor = value if hasattr(value, "stride") else value.base  # `triton.reinterpret` wraps one.
            itemsize, shape = tensor.element_size(), list(tensor.shape)
            address, strides = tensor.data_ptr(), [stride * itemsize for stride in tensor.stride()]
            if tensor.is_meta:  # Its storage has no address, so one is made up.
                address += id(tensor.untyped_storage()) << 48
            dtype = _NUMPY_NAMES.get(name := str(value.dtype).removeprefix("torch."), name)
        else:
            interface = value.__cuda_array_interface__ if _is_on_gpu(value) else value.__array_interface__
            dtype, itemsize, shape = np.dtype(value.dtype).name, np.dtype(value.dtype).itemsize, list(value.shape)
            dense = [itemsize * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
            address, strides = interface["data"][0], list(interface.get("strides") or dense)
        reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
        low = address + sum(reach for reach in reaches if reach < 0)
        high = low if 0 in shape else address + sum(reach for reach in reaches if reach > 0) + itemsize
        self._arrays.append((low, high, address, array := {"dtype": dtype, "shape": shape, "strides": strides}))
        return ["array", array]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_a(value: Any, *names: str) -> bool:
    """Whether its class is one of these, in either compiler. Neither is imported to ask."""
    return any(kind.__name__ in names and _package(kind.__module__) in COMPILERS for kind in type(value).__mro__)


def _is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def _parameters(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.init]
    return list(inspect.signature(kind).parameters)


def _by_public_name(value: Any) -> Any:
    """A compiler's own object goes by the name that users import, since the file that defines it may move."""
    if _package(getattr(value, "__module__", None)) not in COMPILERS:
        return None
    for module in _PUBLIC_MODULES:
        for name, item in vars(sys.modules[module]).items() if module in sys.modules else ():
            if item is value:
                return ["import", module, [name]]
    return None


def _source_of(value: Any, plain: FunctionType) -> str:
    try:
        return getattr(value, "src", None) or inspect.getsource(plain)
    except OSError:
        raise Unrecordable(f"Python cannot supply the source of {plain.__name__}") from None


@functools.cache
def _parsed(text: str) -> tuple[str, list[str], frozenset[str]]:
    """The definition with no decorators or comments; the names in its body; the attributes that it takes."""
    try:
        # Removing the indentation would change strings of several lines.
        node = ast.parse(f"if True:\n{text}").body[0].body[0] if text[0].isspace() else ast.parse(text).body[0]
    except SyntaxError:
        node = None
    if not isinstance(node, ast.FunctionDef):
        raise Unrecordable("only functions that are defined with `def` can be recorded")
    node.decorator_list = []
    inside = [each for statement in node.body for each in ast.walk(statement)]
    names = sorted({each.id for each in inside if isinstance(each, ast.Name)})
    return ast.unparse(node), names, frozenset(each.attr for each in inside if isinstance(each, ast.Attribute))


def _outer_values(plain: FunctionType, names: Iterable[str]) -> dict[str, Any]:
    cells = dict(zip(plain.__code__.co_freevars, plain.__closure__ or ()))
    found = {}
    for name in names:
        with contextlib.suppress(KeyError, ValueError):  # A builtin, a local, or a cell that is still empty.
            value = cells[name].cell_contents if name in cells else plain.__globals__[name]
            if name not in plain.__code__.co_varnames or _is_a(value, "constexpr"):  # A local may start from one.
                found[name] = value
    return found
