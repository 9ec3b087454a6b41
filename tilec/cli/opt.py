"""`tilec-opt`: reads tile IR or a Python kernel, runs passes on it, and prints any stage down to SASS."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from mlir import ir

from tilec import config
from tilec.backend.compiler import CompiledKernel
from tilec.backend.pass_manager import remaining_passes, run_passes, runner_of
from tilec.backend.pipeline import pipeline
from tilec.cli.opt_flags import parse_flags, signature_of
from tilec.cli.python_kernel import describe_arguments, load_kernel, run_file
from tilec.cli.trial import Trial
from tilec.errors import Error
from tilec.ir.context import ir_scope
from tilec.ir.module import options_of, remarks_of, set_options
from tilec.ir.printer import readable
from tilec.ir.verify import is_lowered, parse_module, verify
from tilec.options import Options
from tilec.passes.registry import PASSES, RETIRED, find_pass
from tilec.targets import DEFAULT_TARGET

_SEPARATOR = "// -----\n"
_USEFUL_UPSTREAM = "canonicalize, cse, loop-invariant-code-motion, symbol-dce, strip-debuginfo, convert-scf-to-cf"


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for an error in the input or in tilec, and 2 for one in the flags."""
    try:
        return _run(parse_flags(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        _report(error)
        return 1


def _run(flags: argparse.Namespace) -> int:
    for path in flags.load:
        run_file(path)
    if flags.list_passes:
        print(_pass_list(_fresh_options(flags)))
        return 0
    results: list[bytes] = []
    failures = 0
    for make_module in _inputs(flags):
        try:
            with ir_scope():
                results.append(_Job(flags).process(make_module))
        except Error as error:
            _report(error)
            results.append(b"")
            failures += 1
    if failures < len(results):
        _write(_SEPARATOR.encode().join(results), flags)
    return 1 if failures else 0


class _Job:
    """One module, from its input to its output."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._times: list[tuple[str, float]] = []
        self._trial: Trial | None = None

    def process(self, make_module: Callable[[], ir.Module]) -> bytes:
        flags, start = self._flags, time.perf_counter()
        module = make_module()
        if is_kernel := self._is_for_tilec(module):
            verify(module)
        self._times.append(("reading the input", time.perf_counter() - start))
        self._run_passes = self._run_on_kernel if is_kernel else self._run_on_any
        if flags.options:
            set_options(module, dataclasses.replace(options_of(module), **flags.options))
        if flags.verify_each_run:
            self._trial = Trial(module, flags.grid, flags.argument, flags.seed)
        self._run_passes(module, _passes_before(module, flags.up_to))
        self._run_passes(module, flags.passes)
        if flags.emit != "tile" and not is_lowered(module):
            self._run_passes(module, remaining_passes(module))
        ran = {name.partition("{")[0] for name, _ in self._times}
        for name in flags.print_ir_after:
            if RETIRED.get(name, name) not in ran:
                print(f"tilec-opt: warning: --print-ir-after: no pass named {name} ran", file=sys.stderr)
        if self._trial:
            print(self._trial.summary(), file=sys.stderr)
        if flags.remarks:
            sys.stderr.writelines(f"{remark}\n" for remark in remarks_of(module))
        result = self._emit(module)
        if flags.timing:
            for name, seconds in [*self._times, ("total", time.perf_counter() - start)]:
                print(f"{seconds * 1000:10.1f} ms  {name}", file=sys.stderr)
        return result if isinstance(result, bytes) else f"{result.rstrip()}\n".encode()

    def _is_for_tilec(self, module: ir.Module) -> bool:
        """Otherwise it may be any valid MLIR, as for `mlir-opt`."""
        flags = self._flags
        asked = flags.up_to or flags.emit != "tile" or flags.verify_each_run or flags.options or flags.remarks
        kernels = sum("tile.kernel" in op.attributes for op in module.body)
        return bool(asked or kernels == 1 or any(find_pass(name.partition("{")[0]) for name in flags.passes))

    def _run_on_any(self, module: ir.Module, names: Sequence[str]) -> None:
        for name, run in [(name, runner_of(name)) for name in names]:
            start = time.perf_counter()
            run(module)
            self._after_pass(name, module, time.perf_counter() - start)

    def _run_on_kernel(self, module: ir.Module, names: Sequence[str]) -> None:
        if names:
            run_passes(module, names, verify_each=self._flags.verify_each, after_pass=self._after_pass)

    def _after_pass(self, name: str, module: ir.Module, seconds: float) -> None:
        self._times.append((name, seconds))
        if self._flags.print_ir_after_all or name.partition("{")[0] in self._flags.print_ir_after:
            print(f"// -----// IR Dump After {name} //----- //\n{self._printed(module)}", file=sys.stderr)
        if self._trial:
            self._trial.check(name, module)

    def _printed(self, module: ir.Module) -> str:
        locations = self._flags.print_debuginfo
        if self._flags.print_op_generic:
            return str(module.operation.get_asm(enable_debug_info=locations, print_generic_op_form=True))
        return readable(module, locations=locations)

    def _emit(self, module: ir.Module) -> str | bytes:
        stage = self._flags.emit
        if stage in ("tile", "nvvm"):
            return self._printed(module)
        compiled = CompiledKernel.build("kernel", options_of(module), lambda: module, stage)
        self._times += [(name, seconds) for name, seconds in compiled.seconds.items() if "frontend" not in name]
        result: str | bytes = compiled.asm[stage]
        return result


def _passes_before(module: ir.Module, name: str | None) -> list[str]:
    names, name = (remaining_passes(module), RETIRED.get(name, name)) if name else ([], None)
    if name and name not in names:
        raise Error(f"--up-to: {name} is not among the passes still to run, which are {', '.join(names)}")
    return names[: names.index(name)] if name else []


def _inputs(flags: argparse.Namespace) -> Iterator[Callable[[], ir.Module]]:
    if python := re.fullmatch(r"(.*\.py)(?::(\w*))?", flags.input):
        yield _python_input(python[1], python[2] or "", flags)
        return
    if flags.signature or flags.constant:
        raise Error("a signature goes with a Python kernel, given as file.py:kernel")
    name = "<stdin>" if flags.input == "-" else flags.input
    content = sys.stdin.buffer.read() if flags.input == "-" else Path(flags.input).read_bytes()
    text = content.decode(errors="surrogateescape")
    lines_before = 0
    for part in re.split(r"^// -----[ \t\r]*$", text, flags=re.MULTILINE) if flags.split_input_file else [text]:
        # Blank lines in front keep each part's line numbers.
        yield partial(parse_module, "\n" * lines_before + part, name)
        lines_before += part.count("\n")


def _python_input(path: str, name: str, flags: argparse.Namespace) -> Callable[[], ir.Module]:
    from tilec.frontend import build_module

    kernel, namespace = load_kernel(path, name)
    arguments = describe_arguments(kernel, signature_of(flags), namespace)
    return partial(build_module, kernel, arguments, _fresh_options(flags))


def _fresh_options(flags: argparse.Namespace) -> Options:
    """For where no module gives any."""
    return Options(**{"target": config.target() or DEFAULT_TARGET, **flags.options})


def _write(content: bytes, flags: argparse.Namespace) -> None:
    if flags.output != "-":
        Path(flags.output).write_bytes(content)
    elif flags.emit == "cubin" and sys.stdout.isatty():
        raise Error("a cubin is not text; give -o FILE")
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()


def _pass_list(options: Options) -> str:
    width = max(map(len, PASSES), default=0)
    lines = [f"  --{name:{width}}  {PASSES[name].summary}" for name in sorted(PASSES)]
    upstream = f"Any upstream MLIR pass runs too, such as {_USEFUL_UPSTREAM}."
    order = ",".join(pipeline(options))
    return "\n".join(["Passes:", *lines, "", upstream, "", f"The pipeline for {options.target}:", f"  {order}"])


def _report(error: Exception) -> None:
    if isinstance(error, Error) and error.location:
        message = error.location.explain(f"error: {error.message}")
    elif isinstance(error, Error):
        message = f"tilec-opt: error: {error}"
    elif isinstance(error, OSError):
        message = f"tilec-opt: error: {error.filename}: {error.strerror}"
    else:
        message = f"tilec-opt: error: {type(error).__name__}: {error}. This is a fault in tilec; please report it"
    print(message, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
