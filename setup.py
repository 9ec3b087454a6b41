"""Adds the one file that pyproject.toml cannot: it makes Python import tilec at start-up if TILEC_COMPAT is set."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

START_UP = 'import os; os.environ.get("TILEC_COMPAT") and __import__("tilec")\n'


class BuildWithStartUp(build_py):
    def run(self):
        super().run()
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "tilec_compat.pth").write_text(START_UP)


setup(cmdclass={"build_py": BuildWithStartUp})
