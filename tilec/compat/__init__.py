"""Runs code that imports Triton on tilec, with no edits. docs/porting.md is the manual."""

from tilec.compat.imports import install

__all__ = ["install"]
