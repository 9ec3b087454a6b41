"""The command line of `tilec-opt`. As in `mlir-opt`, a flag that is not one of its own names a pass."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from tilec import __version__, config
from tilec.backend.compiler import STAGES
from tilec.errors import Error
from tilec.options import Options
from tilec.targets import TARGETS
from tilec.text import mistake_at

_MAX_NESTING = 16
_EXAMPLES = """
Any other --flag runs the pass of that name, in the order given: tilec's (see --list-passes) or upstream MLIR's.

examples:
  tilec-opt kernel.mlir --simplify --cse
  tilec-opt softmax.py:softmax_kernel --signature '*fp32:16, *fp32:16, i32, i32, i32, BLOCK=1024' --emit=ptx
"""


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """`passes` lists the passes in order, and `options` has the compiler options that were given."""
    parser, own = _parser()
    passes: list[str] = []
    rest: list[str] = []
    words = iter(argv)
    for word in words:
        flag, has_value, value = word.partition("=")
        name = flag.lstrip("-")
        if name == "pass-pipeline" and flag != name:
            passes += split_pipeline(value if has_value else next(words, ""))
        elif f"--{name}" in own and flag != name:
            rest.append(f"--{name}{has_value}{value}")
        elif re.fullmatch(r"--?[a-z][a-z0-9-]+", flag):
            passes.append(f"{name}{{{value}}}" if has_value else name)
        else:
            rest.append(word)
    flags = parser.parse_args(rest)
    flags.passes = passes
    flags.options = compiler_options(flags)
    return flags


def split_pipeline(text: str) -> list[str]:
    """`builtin.module(a, b{x=1,2}, func.func(c, d))`, with or without the module, is three passes."""
    _check_pipeline(text)
    names, depth, start = [], 0, 0
    for position, character in enumerate(text + ","):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            name, start = text[start:position].strip(), position + 1
            inner = re.fullmatch(r"builtin\.module\s*\((.*)\)", name, re.DOTALL)
            names += split_pipeline(inner[1]) if inner else [name] * bool(name)
    return names


def _check_pipeline(text: str) -> None:
    def mistake(position: int, cause: str) -> Error:
        return Error(mistake_at(text, position, "pipeline", cause))

    opened: list[int] = []
    for position, character in enumerate(text):
        if not (character.isprintable() or character.isspace()):
            raise mistake(position, f"unexpected character {character!r}")
        if character in "({":
            opened.append(position)
            if len(opened) > _MAX_NESTING:
                raise mistake(position, f"brackets nest at most {_MAX_NESTING} deep")
        elif character in ")}" and (not opened or text[opened.pop()] + character not in ("()", "{}")):
            raise mistake(position, f"this {character!r} matches no bracket")
    if opened:
        raise mistake(opened[-1], f"this {text[opened[-1]]!r} is never closed")


def _parser() -> tuple[argparse.ArgumentParser, set[str]]:
    parser = argparse.ArgumentParser(
        "tilec-opt",
        description="Runs passes on tile IR, or compiles a kernel to any stage. Needs no GPU.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    own = {"--help"}
    group = parser.add_argument_group("input and output")

    def add(*names: str, **settings: Any) -> None:
        own.update(group.add_argument(*names, **settings).option_strings)

    def switch(*names: str, help: str) -> None:
        add(*names, action="store_true", help=help)

    add("input", nargs="?", default="-", help="a file of MLIR, - for standard input, or file.py:kernel")
    add("-o", "--output", default="-", metavar="FILE", help="where the result goes")
    add("--emit", choices=STAGES, default="tile", help="after the passes given, compile on to this stage")
    add_signature_flags(add)
    switch("--split-input-file", help="treat the parts between `// -----` lines separately")
    switch("--print-debuginfo", "--mlir-print-debuginfo", help="print source locations")
    switch("--print-op-generic", "--mlir-print-op-generic", help="print MLIR's generic form")
    add("--version", action="version", version=f"tilec {__version__}")

    group = parser.add_argument_group("passes")
    add("--pass-pipeline", metavar="PASSES", help="passes to run, such as 'simplify,cse'")
    add("--load", action="append", default=[], metavar="FILE", help="a Python file that defines passes, ops or targets")
    add("--up-to", metavar="PASS", help="before the passes given, run the pipeline until just before this one")
    switch("--list-passes", help="list tilec's passes, and the target's pipeline")
    switch("--print-ir-after-all", "--mlir-print-ir-after-all", help="print the IR to standard error after each pass")
    add("--print-ir-after", "--mlir-print-ir-after", action="append", default=[], metavar="PASS", help="or after one")
    switch("--timing", "--mlir-timing", help="print the time of each step to standard error")
    switch("--remarks", help="print the compiler's remarks to standard error")
    add("--verify-each", action=argparse.BooleanOptionalAction, default=True, help="verify the IR after each pass")

    group = parser.add_argument_group("running the IR, on seeded inputs")
    switch("--verify-each-run", help="run it after each pass, and name the first that changes the result")
    add("--grid", default="2", metavar="X[,Y[,Z]]", help="the grid to run on; 2 by default")
    add("--argument", action="append", default=[], metavar="NAME=NUMBER", help="a scalar's value, or an array's length")
    add("--seed", type=int, default=0, help="of the arrays' contents")

    group = parser.add_argument_group("compiler options, which override the module's tile.options")
    add_compiler_options(add)
    return parser, own


def add_signature_flags(add: Callable[..., Any]) -> None:
    add("-s", "--signature", default="", help="a Python kernel's arguments, such as '*fp16:16, i32, BLOCK=64'")
    add("-D", "--constant", action="append", default=[], metavar="NAME=VALUE", help="one more argument, by name")


def signature_of(flags: argparse.Namespace) -> str:
    return ", ".join(filter(None, [flags.signature.strip().rstrip(","), *flags.constant]))


def add_compiler_options(add: Callable[..., Any]) -> None:
    add("--target", help=f"{', '.join(TARGETS)}, or one from tilec.define_target")
    add("--planning", choices=("model", "given"), help="whether warps and stages are hints to the model, or given")
    for option in dataclasses.fields(Options):
        flag = f"--{option.name.replace('_', '-')}"
        if option.type in (int, int | None):
            add(flag, type=int, metavar="N")
        elif option.type in (bool, bool | None):
            add(flag, action=argparse.BooleanOptionalAction)


def compiler_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    values = {field.name: getattr(flags, field.name, None) for field in dataclasses.fields(Options)}
    values["planning"] = values["planning"] or config.planning()
    return {name: value for name, value in values.items() if value is not None}
