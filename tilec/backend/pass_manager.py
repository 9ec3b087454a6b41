"""Runs tile passes and upstream MLIR passes, by name, on one module."""

import time
import traceback
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.passmanager import PassManager

from tilec.backend.faults import our_fault
from tilec.backend.pipeline import default_pipeline, for_target, pipeline
from tilec.errors import CompilationError, InternalError, OutOfResources, SourceLocation
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.locations import source_location
from tilec.ir.module import options_of
from tilec.ir.verify import is_lowered, verify
from tilec.passes.registry import PASSES, Pass, find_pass

AfterPass = Callable[[str, ir.Module, float], None]
"""Gets a pass's name, the module that it left, and the seconds that it took."""

_HISTORY = "tile.passes"
_ANYWHERE = ("simplify", "prove-signs")
"""These do not count towards a module's place in the pipeline."""


def registered_passes() -> dict[str, Pass]:
    return PASSES


def remaining_passes(module: ir.Module) -> list[str]:
    """The pipeline from where the module left it; all of it, if its passes were not the pipeline's first."""
    names = pipeline(options_of(module))
    done = [name for name in _history(module) if name in names or _is_own(name)]
    return names[_reached(names, done) or 0 :]


def has_begun(module: ir.Module) -> bool:
    """Whether passes have acted on the module's options."""
    return any(name not in _ANYWHERE for name in _history(module) if _is_own(name)) or is_lowered(module)


def _is_own(name: str) -> bool:
    return name in PASSES and not PASSES[name].is_outside


def _history(module: ir.Module) -> list[str]:
    return str(attribute(module.operation, _HISTORY, "")).split()


def _reached(names: list[str], done: list[str]) -> int | None:
    """How many of `names` are behind a module that has been through `done`. None if it took another way."""
    places = [index for index, name in enumerate(names) if name not in _ANYWHERE]
    done = [name for name in done if name not in _ANYWHERE]
    if done != [names[index] for index in places[: len(done)]]:
        return None
    return places[len(done) - 1] + 1 if done else 0


def _misplaced(module: ir.Module, name: str, done: list[str], error: Exception) -> CompilationError:
    if (outside := find_pass(name)) and outside.is_outside:
        file = outside.run.__code__.co_filename
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        if not lines:
            return CompilationError(f"after the pass {outside.name}, {error}")
        message = f"the pass {outside.name} raised {type(error).__name__}: {error}"
        return CompilationError(message, SourceLocation(file, lines[-1] or 1))
    if name not in PASSES:
        return CompilationError(f"the upstream pass {name} does not suit tile IR: {error}")
    message = f"{name} cannot take this IR, which has been through {', '.join(done) or 'no passes'}"
    return CompilationError(f"{message}. `tilec-opt --list-passes` gives the order", source_location(module.operation))


def print_module(module: ir.Module, *, locations: bool = True) -> str:
    """Text that MLIR parses back to the same module. Skips the verifier. For people, there is `printer.readable`."""
    return str(module.operation.get_asm(enable_debug_info=locations, use_name_loc_as_prefix=True, assume_verified=True))


def run_passes(
    module: ir.Module,
    names: Sequence[str],
    *,
    text: str | None = None,
    verify_each: bool = False,
    after_pass: AfterPass | None = None,
) -> None:
    """A name is a tile pass, or an upstream pipeline such as `cse` or `func.func(canonicalize{top-down=false})`.

    `text` is the module as it is now, if the caller has printed it already; a fault's reproducer starts from it.
    """
    runners = [runner_of(name) for name in names]
    text = text or print_module(module)
    order, done = for_target(default_pipeline(), options_of(module)), _history(module)
    for count, (name, run) in enumerate(zip(names, runners), 1):
        if _is_own(name) and is_lowered(module):
            raise CompilationError(f"{name} takes tile IR, and this is lowered", source_location(module.operation))
        start = time.perf_counter()
        try:
            run(module)
            seconds = time.perf_counter() - start
            if verify_each or not _is_own(name):
                verify_own_work(module)
        except Exception as error:
            if isinstance(error, CompilationError | OutOfResources) and not isinstance(error, InternalError):
                raise
            if _reached(order, [*done, name]) is None:
                raise _misplaced(module, name, done, error) from error
            flags = [f"--pass-pipeline={','.join(names[:count])}"]
            raise our_fault(f"running the pass {name}", error, text, flags) from error
        done.append("".join(name.split()))
        set_attribute(module.operation, _HISTORY, " ".join(done))
        if after_pass:
            after_pass(name, module, seconds)


def verify_own_work(module: ir.Module) -> None:
    """Verifies IR that tilec made, where a fault cannot be the user's."""
    try:
        verify(module)
    except CompilationError as error:
        raise InternalError(f"the IR is not valid: {error}") from None


def runner_of(name: str) -> Callable[[ir.Module], None]:
    if registered := find_pass(name):
        return registered.run
    if registered := find_pass(name.partition("{")[0]):
        raise CompilationError(f"the pass {registered.name} takes no options")
    try:
        manager = PassManager.parse(f"builtin.module({name})")
    except ValueError as error:
        reason = str(error).strip().partition("\n")[0].rpartition("error: ")[2]
        raise CompilationError(f"cannot run {name!r}: {reason}. `tilec-opt --list-passes` lists the passes") from None

    def run(module: ir.Module) -> None:
        try:
            manager.run(module.operation)
        except ir.MLIRError as error:
            raise CompilationError(f"the upstream pass {name} failed: {error}") from None

    return run
