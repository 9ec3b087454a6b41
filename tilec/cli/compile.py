"""`tilec compile`: saves a kernel for `tilec.load`, and writes a launcher in C."""

import argparse
import re
from pathlib import Path

from tilec import config
from tilec.cli.opt_flags import add_compiler_options, add_signature_flags, compiler_options, signature_of
from tilec.errors import Error
from tilec.options import Options
from tilec.runtime.cache.files import publish
from tilec.targets import DEFAULT_TARGET

SUMMARY = "compile a kernel ahead of time, for tilec.load or for C"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE.py:KERNEL")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to save it; KERNEL.tilec by default")
    parser.add_argument("--c", action="store_true", help="also write a C header and launcher, named after the output")
    add_signature_flags(parser.add_argument)
    add_compiler_options(parser.add_argument_group("compiler options").add_argument)


def run(flags: argparse.Namespace) -> int:
    from tilec.cli import c_launcher
    from tilec.cli.python_kernel import describe_arguments, file_and_name, load_kernel
    from tilec.runtime.saved import compile_ahead

    file, name = file_and_name(flags.kernel)
    output = flags.output or Path(f"{name}.tilec")
    if output.suffix in (".py", ".c", ".h") or output.is_dir() or not output.parent.is_dir():
        raise Error(f"cannot save as {output}: give a name such as {name}.tilec, in a folder that exists")
    if flags.c and not re.fullmatch(r"[A-Za-z]\w*", output.stem, re.ASCII):
        raise Error(f"the C functions are named after the output, and {output.stem!r} is no name in C")
    texts = (
        {output.with_suffix(".h"): c_launcher.header, output.with_suffix(".c"): c_launcher.source} if flags.c else {}
    )
    for path in texts:
        if path.exists() and not path.read_bytes().startswith(c_launcher.BANNER.encode()):
            raise Error(f"{path} exists and tilec did not write it; remove it, or choose another output")

    function, namespace = load_kernel(file, name)
    options = Options(**{"target": config.target() or DEFAULT_TARGET, **compiler_options(flags)})
    kernel = compile_ahead(function, describe_arguments(function, signature_of(flags), namespace), options)
    kernel.save(output)
    for path, write in texts.items():
        publish(path, write(kernel, output.stem).encode())
    print(f"Saved {name}({', '.join(kernel.parameters)}) for {options.target} as", *[output, *texts])
    return 0
