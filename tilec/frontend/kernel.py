"""A kernel's parameters, and the one place where a mistake gets its location."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mlir import ir

from tilec import language as tl
from tilec.errors import CompilationError, Error, InternalError, SourceLocation, StaticAssertionError
from tilec.frontend import folding
from tilec.frontend.emission import ir_type
from tilec.frontend.scope import Position, ReadAfterLoop, Scope
from tilec.frontend.stepping import Steps, WantsSteps
from tilec.frontend.translator import Translator, symbol_name
from tilec.ir.module import Parameter, add_kernel, kernel_of, new_module, remark
from tilec.ir.traverse import body_of
from tilec.language.constants import unwrap
from tilec.language.dependencies import Dependencies
from tilec.language.emitter import CURRENT
from tilec.language.function import TileFunction
from tilec.language.values import tensor
from tilec.options import Options
from tilec.signature import Constant, Description, Descriptor, Pointer, Scalar, Tuple

_SHOWN_CALLERS = 8


def _parts(argument: Tuple | Descriptor) -> tuple[Description, ...]:
    return argument.items if isinstance(argument, Tuple) else (argument.base, *argument.shape, *argument.strides)


def _parameters(name: str, argument: Description) -> Iterator[Parameter]:
    if isinstance(argument, Pointer):
        yield Parameter(name, ir_type(tl.pointer_type(argument.dtype)), argument.divisibility)
    elif isinstance(argument, Scalar) and not argument.is_one:
        yield Parameter(name, ir_type(argument.dtype), argument.divisibility)
    elif isinstance(argument, Tuple | Descriptor):
        for index, part in enumerate(_parts(argument)):
            yield from _parameters(f"{name}[{index}]", part)


def _value(argument: Description, handles: Iterator[ir.Value], is_const: bool = False) -> Any:
    if isinstance(argument, Constant):
        return unwrap(argument.value)
    if isinstance(argument, Pointer):
        return tensor(next(handles), tl.pointer_type(argument.dtype, const=is_const))
    if isinstance(argument, Scalar):
        return folding.known(1, argument.dtype) if argument.is_one else tensor(next(handles), argument.dtype)
    parts = [_value(part, handles) for part in _parts(argument)]
    if isinstance(argument, Tuple):
        return argument.named(*parts) if argument.named else tuple(parts)
    rank = len(argument.shape)
    return tl.make_tensor_descriptor(
        parts[0], parts[1 : rank + 1], parts[rank + 1 :], argument.block_shape, argument.padding
    )


def _complete(function: TileFunction, arguments: Mapping[str, Description]) -> dict[str, Description]:
    """In the signature's order, with the defaults, and then the names that go to `**META`."""
    parameters = function.signature.parameters
    complete: dict[str, Description] = {}
    for name, parameter in parameters.items():
        if name in arguments:
            complete[name] = arguments[name]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            complete[name] = Tuple(())
        elif parameter.default is not parameter.empty:
            complete[name] = Constant(parameter.default)
        elif parameter.kind is not parameter.VAR_KEYWORD:
            raise CompilationError(f"{function.__name__} needs an argument for `{name}`")
    for name in arguments.keys() - complete.keys():
        if _meta_name(function) is None:
            raise CompilationError(f"{function.__name__} has no parameter `{name}`")
    return complete | dict(arguments)


def _meta_name(function: TileFunction) -> str | None:
    parameters = function.signature.parameters.values()
    return next((each.name for each in parameters if each.kind is inspect.Parameter.VAR_KEYWORD), None)


def _translate(translator: Translator, scope: Scope, arguments: Mapping[str, Description]) -> None:
    function = scope.function
    arguments = _complete(function, arguments)
    parameters = [parameter for name, argument in arguments.items() for parameter in _parameters(name, argument)]
    with translator.position.location():
        block = body_of(add_kernel(translator.module, symbol_name(function.__name__), parameters))
    handles = iter(block.arguments)
    with translator.building(block):
        meta = {}
        for name, argument in arguments.items():
            if declared := function.signature.parameters.get(name):
                scope[name] = _value(argument, handles, declared.annotation in (tl.const, "tl.const"))
                translator.name(name, scope[name], scope)
            else:
                meta[name] = _value(argument, handles)
        if meta_name := _meta_name(function):
            scope[meta_name] = meta
        translator.reader(scope).read_function()
        translator.create("func.return", [], [])


def _shortened(location: SourceLocation, callers: int = _SHOWN_CALLERS) -> SourceLocation:
    """Keeps the innermost calls and the kernel's own."""
    caller = location.caller
    while caller and caller.caller and callers <= 1:
        caller = caller.caller
    return replace(location, caller=caller and _shortened(caller, callers - 1))


def build_module(
    function: TileFunction,
    arguments: Mapping[str, Description],
    options: Options,
    dependencies: Dependencies | None = None,
) -> ir.Module:
    """A kernel as tile IR, specialised for these arguments. Call it inside `ir_scope()`.

    `dependencies`, which are of the function and its constant arguments, gain what it reads through objects.
    """
    keeping: set[ast.stmt] = set()
    has_steps = False
    while True:
        position = Position(Scope(function, {}, None), function.tree)
        translator = Translator(new_module(options), options, position, dependencies or Dependencies())
        translator.keeping_loops = keeping
        translator.mark = Steps(translator).mark if has_steps else None
        try:
            return _read(translator, arguments)
        except ReadAfterLoop as request:
            keeping.add(request.loop)
        except WantsSteps:
            has_steps = True


def _read(translator: Translator, arguments: Mapping[str, Description]) -> ir.Module:
    token = CURRENT.set(translator)
    kind = CompilationError
    try:
        _translate(translator, translator.position.scope, arguments)
        translator.reads.finish()
        if translator.reads.is_opaque:
            cause = "plain Python that takes tiles can reach something opaque"
            remark(translator.module, kernel_of(translator.module), f"every launch runs the frontend again, as {cause}")
        return translator.module
    except (ReadAfterLoop, WantsSteps):
        raise
    except Error as error:
        message, location = error.message, error.location
        kind = StaticAssertionError if isinstance(error, StaticAssertionError) else kind
    except RecursionError:
        message, location = "expressions, branches and calls nest too deeply here; split this up", None
    except Exception as error:
        message = f"tilec failed while reading this; the fault is tilec's, not the kernel's ({error!r})"
        raise InternalError(message, translator.position.source()) from error
    finally:
        CURRENT.reset(token)
    # Raised out here, it has none of the compiler's frames in its traceback.
    raise kind(message, _shortened(location or translator.position.source()))
