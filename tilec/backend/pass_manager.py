"""Runs tile passes and upstream MLIR passes, by name, on one module."""

import time
import traceback
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.passmanager import PassManager

from tilec import forks
from tilec.backend.faults import is_refusal, our_fault
from tilec.backend.pipeline import ANYWHERE, SINCE_RELEASE, default_pipeline, departures, pipeline
from tilec.errors import CompilationError, Error, InternalError, SourceLocation
from tilec.ir.cache import cached, caching, note_edit
from tilec.ir.declare import set_attribute
from tilec.ir.locations import source_location
from tilec.ir.module import HISTORY, history_of, options_of
from tilec.ir.verify import is_lowered, verify
from tilec.passes.registry import PASSES, Pass, find_pass, with_successors

AfterPass = Callable[[str, ir.Module, float], None]
"""Gets a pass's name, the module that it left, and the seconds that it took."""


def remaining_passes(module: ir.Module) -> list[str]:
    """The pipeline from where the module left it; all of it, if its passes were not the pipeline's first."""
    names = pipeline(options_of(module))
    done = [name for name in with_successors(history_of(module)) if name in names or _is_own(name)]
    places = [index for index, name in enumerate(names) if name not in ANYWHERE]
    places = [index for index in places if names[index] in done or names[index] not in SINCE_RELEASE]
    done = [name for name in done if name not in ANYWHERE]
    is_on_the_way = done and done == [names[index] for index in places[: len(done)]]
    return names[places[len(done) - 1] + 1 :] if is_on_the_way else names


def has_begun(module: ir.Module) -> bool:
    """Whether passes have acted on the module's options."""
    return any(name not in ANYWHERE for name in history_of(module) if _is_own(name)) or is_lowered(module)


def _is_own(name: str) -> bool:
    return name in PASSES and not PASSES[name].is_outside


def _require_needs(module: ir.Module, taker: Pass, done: list[str]) -> None:
    """Looks at the IR for each invariant that the passes so far do not vouch for."""
    order = default_pipeline()
    for giver in _needed_by(taker):
        assert giver.ensures
        if giver.name in done:
            since = [name for name in done[done.index(giver.name) :] if name not in ANYWHERE]
            if giver.ensures.is_lasting or since == [name for name in order if name in since]:
                continue
        if (breach := giver.ensures.find_breach(module)) is not None:
            message = f"{taker.name} needs {giver.ensures.text}, which {giver.name} sees to"
            raise CompilationError(message, source_location(breach) or source_location(module.operation))


def _needed_by(taker: Pass) -> list[Pass]:
    """Directly or not, the earliest first."""
    found: dict[str, Pass] = {}
    for name in taker.needs:
        if not ((giver := find_pass(name)) and giver.ensures):
            raise CompilationError(f"{taker.name} needs {name}, which is not a pass that ensures anything")
        found |= {each.name: each for each in (*_needed_by(giver), giver)}
    return list(found.values())


def _blame_edits(module: ir.Module, name: str, edits: str, error: Exception) -> Error:
    """What went wrong in a pipeline of the user's making."""
    found, where = find_pass(name), source_location(module.operation)
    if found and found.is_outside and not is_refusal(error):
        file = found.run.__code__.co_filename
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        if not lines:
            return CompilationError(f"after the pass {found.name}, {error}")
        message = f"the pass {found.name} raised {type(error).__name__}: {error}"
        return CompilationError(message, SourceLocation(file, lines[-1] or 1))
    if not found:
        return CompilationError(f"the upstream pass {name} does not suit tile IR: {error}")
    advice = f"This pipeline {edits}; `tilec-opt --list-passes` gives the usual order"
    if isinstance(error, Error) and is_refusal(error):
        return error if found.is_outside else type(error)(f"{error.message}. {advice}", error.location)
    return CompilationError(f"{name} cannot take this IR. {advice}", where)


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
    names = with_successors(names)
    runners = [runner_of(name) for name in names]
    text = text or print_module(module)
    options, done = options_of(module), history_of(module)
    is_edited = bool(departures([*done, *names], options))
    with caching():
        for count, (name, run) in enumerate(zip(names, runners), 1):
            if _is_own(name) and is_lowered(module):
                raise CompilationError(f"{name} takes tile IR, and this is lowered", source_location(module.operation))
            found, edits = find_pass(name), is_edited and departures([*done, name], options)
            try:
                if found and edits:
                    _require_needs(module, found, done)
                seconds = _run_pass(module, name, run, verify_each)
            except Exception as error:
                if edits:
                    raise _blame_edits(module, name, edits, error) from error
                if is_refusal(error):
                    raise
                flags = [f"--pass-pipeline={','.join(names[:count])}"]
                raise our_fault(f"running the pass {name}", error, text, flags) from error
            done.append("".join(name.split()))
            with caching(False):
                set_attribute(module.operation, HISTORY, " ".join(done))
                if after_pass:
                    after_pass(name, module, seconds)


def _run_pass(module: ir.Module, name: str, run: Callable[[ir.Module], None], verifies: bool) -> float:
    """Gives the seconds that it took. What analyses found stays known for as long as no pass edits the IR."""
    found, start = find_pass(name), time.perf_counter()
    if is_own := _is_own(name):
        run(module)
    else:
        if found and is_lowered(module):
            from mlir.dialects import llvm, nvvm  # noqa: F401 - a user's pass may use their classes' accessors
        note_edit()
        with caching(False):
            run(module)
    seconds = time.perf_counter() - start
    if verifies or not is_own:
        cached(verify_own_work, module)
        if found and found.ensures and (breach := found.ensures.find_breach(module)) is not None:
            raise InternalError(f"it promises {found.ensures.text}", source_location(breach))
    return seconds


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
        if forks.ends_the_process(lambda: manager.run(module.operation)):
            raise CompilationError(f"the upstream pass {name} crashes on this IR")
        try:
            manager.run(module.operation)
        except ir.MLIRError as error:
            raise CompilationError(f"the upstream pass {name} failed: {error}") from None

    return run
