"""Learns a kernel's arguments by running a script until it is about to compile that kernel."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

from tilec.cli.python_kernel import run_file
from tilec.errors import Error
from tilec.language.function import TileFunction
from tilec.options import Options
from tilec.runtime.jit import JITFunction
from tilec.signature import Description
from tilec.tuning.autotune import in_trial


class _Reached(BaseException):
    """Not an `Exception`, so that the script does not catch it."""


def first_launch(path: str, name: str) -> tuple[TileFunction, Mapping[str, Description], Options]:
    """The script runs as `__main__`, with no arguments, and what it prints goes to standard error.

    An autotuner makes its choice first.
    """
    compile_variant, run, others = JITFunction.compile, JITFunction.run, dict[str, None]()

    def launch(kernel: JITFunction, /, *arguments: Any, **keywords: Any) -> Any:
        # A winner has been compiled already, so a new kernel must ask.
        if kernel.__name__ == name and not in_trial.get():
            kernel = JITFunction(kernel, kernel.do_not_specialize, kernel.do_not_specialize_on_alignment, kernel.debug)
        return run(kernel, *arguments, **keywords)

    def watch(kernel: JITFunction, arguments: Mapping[str, Description], options: Options, *rest: Any) -> Any:
        if kernel.__name__ == name and not in_trial.get():
            raise _Reached(kernel, arguments, options)
        others[kernel.__name__] = None
        return compile_variant(kernel, arguments, options, *rest)

    try:
        with (
            mock.patch.object(JITFunction, "compile", watch),
            mock.patch.object(JITFunction, "run", launch),
            mock.patch.object(sys, "argv", [path]),
            contextlib.redirect_stdout(sys.stderr),
        ):
            run_file(path, as_main=True)
    except _Reached as reached:
        kernel, arguments, options = reached.args
        return kernel, arguments, options
    launched = f"launches only {', '.join(others)}" if others else "launches no kernel"
    raise Error(f"as a script, {path} {launched}, so give the arguments of {name} with --signature")
