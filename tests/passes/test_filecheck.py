"""Runs the `// RUN:` lines of every .mlir file beside this one, in this process.

A line is a pipe of `tilec-opt` and `filecheck` commands. `%s` is the file and `%S` its folder. `not` before a command
expects it to fail, `2>&1` sends its messages down the pipe too, and a backslash continues on the next RUN line.
"""

import contextlib
import io
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
from filecheck.main import main as filecheck_main

from tilec.backend.pipeline import pipeline
from tilec.cli.opt import main as tilec_opt
from tilec.options import Options
from tilec.targets import TARGETS


def filecheck(arguments):
    with pytest.raises(SystemExit) as stop:
        filecheck_main(["filecheck", *arguments])
    return stop.value.code


TOOLS = {"tilec-opt": tilec_opt, "filecheck": filecheck}


def run_lines(path):
    joined = "\n".join(re.findall(r"//\s*RUN:(.*)", path.read_text())).replace("\\\n", " ")
    return [line.strip() for line in joined.splitlines()]


def commands(line, path):
    words = [word.replace("%s", str(path)).replace("%S", str(path.parent)) for word in shlex.split(line)]
    while "|" in words:
        yield words[: words.index("|")]
        words = words[words.index("|") + 1 :]
    yield words


def stream(text=""):
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", write_through=True)


def run(words, piped):
    must_fail, merged = words[0] == "not", "2>&1" in words
    tool, *arguments = [word for word in words[must_fail:] if word != "2>&1"]
    output = stream()
    messages = output if merged else stream()
    with mock.patch.object(sys, "stdin", stream(piped)), contextlib.redirect_stdout(output):
        with contextlib.redirect_stderr(messages):
            status = TOOLS[tool.lower()](arguments)
    printed, said = (each.buffer.getvalue().decode() for each in (output, messages))
    if bool(status) != must_fail:
        report = f"`{shlex.join(words)}` gave status {status}\n{printed}{'' if merged else said}"
        pytest.fail(report + (f"\nIts input was:\n{piped}" if piped else ""), pytrace=False)
    return printed


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.mlir")), ids=lambda path: path.stem)
def test_file(path):
    lines = run_lines(path)
    assert any("filecheck" in line.lower() for line in lines), "the file checks nothing"
    for line in lines:
        piped = ""
        for words in commands(line, path):
            piped = run(words, piped)


@pytest.mark.parametrize("name", sorted({name for target in TARGETS for name in pipeline(Options(target=target))}))
def test_every_pass_has_a_file_that_runs_it(name):
    lines = run_lines(Path(__file__).with_name(f"{name}.mlir"))
    assert any(re.search(rf"(--|--print-ir-after=){name}\b", line) for line in lines)
