"""Enumerates the mappings that satisfy what a structure's operators demand."""

from collections.abc import Iterator

from tilec.superopt.counts import Counts
from tilec.superopt.graph import Graph
from tilec.superopt.matching import Tables
from tilec.superopt.structures import Structure
from tilec.superopt.terms import MERGES, Stage, reduced_in


def mappings(structure: Structure, tables: Tables, counts: Counts) -> Iterator[Graph]:
    """The grid takes every axis that it may, since a grid dimension of size 1 splits nothing."""
    root, traits = structure.term, structure.traits
    streamed = frozenset().union(*(term.axes for term in structure.subterms if term.op == "stream"))
    merged = reduced_in(*(term for term in structure.subterms if term.op in MERGES))
    loops = [axes for axes in tables.solutions(traits.loop.allowed) if axes <= streamed]
    splits = [axes for axes in tables.solutions(traits.split.allowed) if axes <= merged]
    choices = 2 ** len(root.axes) * tables.size ** (2 if traits.stage == Stage.SECOND else 1)
    counts.note("mapping", choices, len(loops) * len(splits))
    return (Graph(root, root.axes - traits.reduced, loop, split) for loop in loops for split in splits)
