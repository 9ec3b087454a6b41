"""Runs tile passes and upstream MLIR passes, by name, on one module."""

import importlib
import time
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.passmanager import PassManager

from tilec.backend.faults import our_fault
from tilec.errors import CompilationError, InternalError, OutOfResources
from tilec.ir.verify import verify
from tilec.passes.registry import PASSES, Pass

AfterPass = Callable[[str, ir.Module, float], None]
"""Gets a pass's name, the module that it left, and the seconds that it took."""


def registered_passes() -> dict[str, Pass]:
    importlib.import_module("tilec.backend.pipeline")
    return PASSES


def print_module(module: ir.Module, *, locations: bool = True) -> str:
    """Text that parses back to the same module. Skips the verifier, which printing would otherwise run."""
    return str(module.operation.get_asm(enable_debug_info=locations, assume_verified=True))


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
    runners = [_runner(name) for name in names]
    text = text or print_module(module)
    for count, (name, run) in enumerate(zip(names, runners), 1):
        start = time.perf_counter()
        try:
            run(module)
            seconds = time.perf_counter() - start
            if verify_each:
                verify_own_work(module)
        except Exception as error:
            if isinstance(error, CompilationError | OutOfResources) and not isinstance(error, InternalError):
                raise
            flags = [f"--pass-pipeline={','.join(names[:count])}"]
            raise our_fault(f"running the pass {name}", error, text, flags) from error
        if after_pass:
            after_pass(name, module, seconds)


def verify_own_work(module: ir.Module) -> None:
    """Verifies IR that tilec made, where a fault cannot be the user's."""
    try:
        verify(module)
    except CompilationError as error:
        raise InternalError(f"the IR is not valid: {error}") from None


def _runner(name: str) -> Callable[[ir.Module], None]:
    if registered := registered_passes().get(name):
        return registered.run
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
