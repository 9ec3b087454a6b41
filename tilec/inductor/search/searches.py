"""The proved kernels for a formula: from the cache folder, which needs no egglog, or else from a new search."""

import contextlib
import functools
import hashlib
import importlib.util
import json
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from tilec import config
from tilec.errors import Error
from tilec.inductor.gemms import Unsupported
from tilec.inductor.search.formula import Formula
from tilec.ops.operands import Operand
from tilec.superopt import saved
from tilec.superopt.rounding import as_accurate
from tilec.superopt.search import Findings, search
from tilec.superopt.tracing import trace

_KEY_VERSION = 1
_SECONDS = 60


def findings_for(formula: Formula, inputs: Sequence[Operand]) -> Findings:
    """Raises Unsupported."""
    findings = _recall(path := _path(formula, inputs))
    if findings is None:
        if not _has_egglog():
            raise Unsupported("no search of it is cached, and a new one needs egglog: pip install 'tilec[superopt]'")
        findings = _search(formula, tuple(inputs))
        if not findings.is_complete:  # It is not saved, since a less busy machine might finish.
            raise Unsupported(f"its search did not end within {_SECONDS} seconds")
        _save(findings, path)
    if not findings.plans:
        raise Unsupported("no fused kernel was proved")
    converted = [view.array for view, each in zip(findings.program.inputs, inputs) if each.dtype != formula.element]
    if not (findings := as_accurate(formula.typed(findings), converted)).plans:
        raise Unsupported("every fused kernel that was proved may overflow, or lose digits, where it does not")
    return findings


def what_can_be_found() -> Hashable:
    """For the key of a compiled graph, which is stale once egglog is installed or searches are copied in."""
    folder = _folder()
    return _has_egglog() or tuple(sorted(path.name for path in (folder.glob("*.search") if folder else ())))


@functools.cache
def _search(formula: Formula, inputs: tuple[Operand, ...]) -> Findings:
    def region(*matrices: object) -> object:
        return formula(*matrices)

    program = trace(region, [each.shape for each in inputs])
    return search(replace(program, dtype=formula.element), inputs, _SECONDS, lambda _: None)


def _has_egglog() -> bool:
    return importlib.util.find_spec("egglog") is not None


def _folder() -> Path | None:
    root = config.cache_dir()
    return root and root / "searches"


def _path(formula: Formula, inputs: Sequence[Operand]) -> Path | None:
    """The name holds nothing of the machine, of PyTorch or of the compiler, since a proof depends on none of them."""
    key = json.dumps([_KEY_VERSION, saved.FORMAT.version, formula.steps, [each.shape for each in inputs]])
    folder = _folder()
    return folder and folder / f"{hashlib.sha256(key.encode()).hexdigest()}.search"


def _recall(path: Path | None) -> Findings | None:
    with contextlib.suppress(Error):
        return saved.read(path) if path else None
    return None


def _save(findings: Findings, path: Path | None) -> None:
    if path:
        with contextlib.suppress(OSError, Error):
            path.parent.mkdir(parents=True, exist_ok=True)
            saved.write(findings, path)
