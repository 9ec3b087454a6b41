"""The `tilec` command."""

import argparse
import bdb
import os
import sys
from collections.abc import Sequence

from tilec import __version__
from tilec.cli import cache, compare, compile, doctor, explain, layout, profile, replay, superopt, tunings
from tilec.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for an error, and 2 for one in the flags."""
    parser = argparse.ArgumentParser("tilec", description="Explains and compiles kernels. See also tilec-opt.")
    parser.add_argument("--version", action="version", version=f"tilec {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (compare, profile, explain, replay, layout, compile, superopt, cache, tunings, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_flags(command)
        command.set_defaults(run=module.run)
    try:
        flags = parser.parse_args(argv)
        return int(flags.run(flags))
    except SystemExit as stop:
        return int(stop.code or 0)
    except BrokenPipeError:  # The reader has seen enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except bdb.BdbQuit:  # The user has left the debugger, at a kernel's `breakpoint()`.
        return 1
    except (Error, OSError) as error:
        print(f"tilec: error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
