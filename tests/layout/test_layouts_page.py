"""The examples in the manual's page on layouts print what it shows."""

import doctest
from pathlib import Path


def test_examples_run() -> None:
    page = Path(__file__).parents[2] / "docs" / "layouts.md"
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted > 0
    assert failed == 0
