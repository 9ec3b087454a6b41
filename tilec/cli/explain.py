"""`tilec explain`: what a kernel uses of the GPU, and what became of each of its lines."""

import argparse
import dataclasses
from pathlib import Path

from tilec import config
from tilec.cli.opt_flags import add_compiler_options, add_signature_flags, compiler_options, signature_of
from tilec.errors import Error
from tilec.options import LAUNCH_OPTIONS, Options
from tilec.runtime.cache.files import publish
from tilec.targets import DEFAULT_TARGET

SUMMARY = "show a kernel's registers, shared memory, occupancy and remarks, or a page of all its stages"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no signature, the file runs as a script until it launches the kernel, which gives one."
    parser.add_argument("kernel", metavar="FILE.py:KERNEL")
    parser.add_argument(
        "--html", nargs="?", const="", metavar="FILE", help="also write the page, to KERNEL.html by default"
    )
    add_signature_flags(parser.add_argument)
    add_compiler_options(parser.add_argument_group("compiler options").add_argument)


def run(flags: argparse.Namespace) -> int:
    from tilec.cli.first_launch import first_launch
    from tilec.cli.python_kernel import describe_arguments, file_and_name, load_kernel
    from tilec.cli.signature_text import format_signature
    from tilec.explain.page import page_of
    from tilec.explain.report import investigate
    from tilec.explain.terminal import print_report

    file, name = file_and_name(flags.kernel)
    page = None if flags.html is None else Path(flags.html or f"{name}.html")
    if page and (page.suffix.lower() not in (".html", ".htm") or page.is_dir() or not page.parent.is_dir()):
        raise Error(f"cannot write the page to {page}: give a name such as {name}.html, in a folder that exists")
    if signature := signature_of(flags):
        kernel, namespace = load_kernel(file, name)
        arguments = describe_arguments(kernel, signature, namespace)
        options = Options(target=config.target() or DEFAULT_TARGET)
    else:
        kernel, launched, options = first_launch(file, name)
        arguments = dict(launched)
    options = dataclasses.replace(options, **compiler_options(flags))
    report = investigate(kernel, arguments, options, f"({format_signature(arguments)}) {_chosen(options)}")
    if page:  # First, since a reader such as `head` may end the program as it prints.
        publish(page, page_of(report).encode())
    print_report(report)
    if page:
        print(f"\nWrote {page}")
    return 0


def _chosen(options: Options) -> str:
    always, usual = ("num_warps", "num_stages"), Options()
    names = [name for name in LAUNCH_OPTIONS if name in always or getattr(options, name) != getattr(usual, name)]
    return ", ".join(f"{name}={getattr(options, name)}" for name in names)
