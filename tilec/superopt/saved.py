"""A search's findings as a file. Reading one needs no egglog, and checks all that reaches generated source."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from tilec.errors import Error
from tilec.runtime.cache.files import Format
from tilec.superopt.checks import agrees_in_floats
from tilec.superopt.counts import STAGES, Counts
from tilec.superopt.exponentials import levelling_of
from tilec.superopt.graph import Graph, Piece, Plan
from tilec.superopt.lowering import Levelling, arrays_in, lower
from tilec.superopt.plans import unfused
from tilec.superopt.program import SYMBOLS, Program
from tilec.superopt.search import Findings
from tilec.superopt.terms import ACCUMULATORS, BINARY, FOLDS, MERGES, READS, UNARY, Axes, Term, View, walk
from tilec.superopt.tracing import PLAIN_NAME

FORMAT = Format("search", 1)
_AXIS = re.compile(r"[a-y]\d*", re.ASCII)
_OPERANDS = (
    dict.fromkeys((*READS, "constant", "extent"), 0)
    | dict.fromkeys((*UNARY, *FOLDS, *ACCUMULATORS, *MERGES), 1)
    | dict.fromkeys((*BINARY, "matmul"), 2)
)


def write(findings: Findings, path: Path) -> None:
    try:
        FORMAT.write(path, record_of(findings))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def record_of(findings: Findings) -> dict[str, Any]:
    program, pieces = findings.program, [piece for plan in findings.plans for piece in plan]
    roots = (*program.targets, *(term for each in pieces for term in (each.target, *(g.root for g in each.graphs))))
    number = {term: index for index, term in enumerate(walk(*roots))}

    def piece_record(piece: Piece) -> Any:
        graphs = [[number[g.root], sorted(g.grid), sorted(g.loop), sorted(g.split)] for g in piece.graphs]
        return {"target": number[piece.target], "result": piece.result, "graphs": graphs}

    return {
        "terms": [[term.op, term.detail, *map(number.get, term.args)] for term in number],
        "name": program.name,
        "inputs": program.inputs,
        "result": program.result,
        "targets": [number[target] for target in program.targets],
        "fixed": program.fixed,
        "plans": [list(map(piece_record, plan)) for plan in findings.plans],
        "counts": [{stage: each[stage] for stage in STAGES} for each in (findings.counts.seen, findings.counts.pruned)],
        "complete": findings.is_complete,
    }


def read(path: Path) -> Findings:
    record = FORMAT.read(path)
    try:
        return findings_in(record)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise Error(f"{path} does not hold a valid search: {error}") from None


def findings_in(record: Any) -> Findings:
    terms: list[Term] = []
    for op, detail, *args in record["terms"]:
        if _OPERANDS.get(op) != len(args):
            raise ValueError(f"{op!r} is no operator of {len(args)} operands")
        terms.append(Term(op, *(terms[arg] for arg in args), detail=_detail(op, detail)))

    def piece(entry: Any) -> Piece:
        graphs = tuple(Graph(terms[root], *map(_axes, mapping)) for root, *mapping in entry["graphs"])
        return Piece(terms[entry["target"]], _view(entry["result"]), graphs)

    program = Program(
        _matching(PLAIN_NAME, record["name"]),
        tuple(map(_view, record["inputs"])),
        _view(record["result"]),
        tuple(terms[target] for target in record["targets"]),
        {_matching(_AXIS, symbol): int(extent) for symbol, extent in record["fixed"].items()},
    )
    counts = Counts(*(Counter({stage: int(each.get(stage, 0)) for stage in STAGES}) for each in record["counts"]))
    plans = tuple(tuple(part for entry in plan for part in _checked(piece(entry))) for plan in record["plans"])
    return Findings(program, plans, counts, bool(record["complete"]))


def _checked(piece: Piece) -> Plan:
    """Drops graphs that overflow, which older searches kept since they gave every exponential a running maximum."""
    target, result = piece.target, piece.result
    everywhere = Levelling(frozenset((arrays_in(target), symbol) for symbol in SYMBOLS), frozenset())

    def is_sound(graph: Graph) -> bool:
        is_as_checked = lower(graph, result, levelling_of(target)) == lower(graph, result, everywhere)
        return is_as_checked or agrees_in_floats(graph, target, result)

    graphs = tuple(filter(is_sound, piece.graphs))
    return (Piece(target, result, graphs),) if graphs or not piece.graphs else unfused(target, result)


def _detail(op: str, detail: Any) -> Any:
    if op in READS:
        return _view(detail)
    if op == "constant" and not math.isfinite(detail):
        raise ValueError(f"{detail} is no finite constant")
    return (
        float(detail) if op == "constant" else _matching(_AXIS, detail) if op in (*FOLDS, "matmul", "extent") else None
    )


def _view(entry: Any) -> View:
    array, axes = entry
    return View(_matching(PLAIN_NAME, array), tuple(None if axis is None else _matching(_AXIS, axis) for axis in axes))


def _axes(names: Any) -> Axes:
    return frozenset(_matching(_AXIS, name) for name in names)


def _matching(pattern: re.Pattern[str], text: str) -> str:
    if not pattern.fullmatch(text):
        raise ValueError(f"{text!r} is no plain name")
    return text
