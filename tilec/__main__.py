"""`python -m tilec` is the `tilec` command."""

import runpy

if __name__ == "__main__":
    runpy.run_module("tilec.cli.main", run_name="__main__")
