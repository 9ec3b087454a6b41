"""The manual's snippets run, and its links lead somewhere."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tilec.cli.main import main as tilec
from tilec.cli.opt import main as tilec_opt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = {"tilec": tilec, "tilec-opt": tilec_opt}
EXTRAS = {"pytorch": "torch", "superoptimizer": "egglog"}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def has_snippets(page):
    return any(language in ("python", "sh") for language, _ in BLOCK.findall(page.read_text()))


@pytest.mark.parametrize("page", [*filter(has_snippets, PAGES)], ids=lambda page: page.stem)
def test_snippets_run(page, tmp_path, monkeypatch, cache_dir):
    """A page's commands run first, and then its Python as one script. Commands other than tilec's own are not run."""
    pytest.importorskip(EXTRAS.get(page.stem, "tilec"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEC_BACKEND", "sim" if page.stem in ("simulator", "writing-a-pass") else "interp")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = BLOCK.findall(page.read_text())
    shell = "".join(text for language, text in blocks if language == "sh").replace("\\\n", " ")
    for words in filter(None, (shlex.split(line, comments=True) for line in shell.splitlines())):
        assert words[0] not in COMMANDS or COMMANDS[words[0]](words[1:]) == 0, words
    python = [text for language, text in blocks if language == "python"]
    (script := tmp_path / "snippets.py").write_text("\n".join(text for text in python if ">>>" not in text))
    if "compat.install" in script.read_text():  # It changes how the whole process imports.
        subprocess.run([sys.executable, script], cwd=ROOT, check=True)
    else:
        runpy.run_path(str(script), run_name="snippets")
    assert doctest.testfile(str(page), module_relative=False, encoding="utf-8").failed == 0


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "code", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
