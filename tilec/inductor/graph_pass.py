"""The pass that Inductor runs on each forward and backward graph."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilec import config
from tilec.inductor import fusion, gemms
from tilec.inductor.choice import Choice, Timings, choose, time_all
from tilec.inductor.flex.rewrite import take_attention
from tilec.inductor.gemms import Unsupported
from tilec.inductor.problem import Problem
from tilec.inductor.reporting import Entry, first_line, record
from tilec.inductor.rewrite import rewrite
from tilec.inductor.samples import layout_of
from tilec.inductor.search.rewrite import Rivals, take_regions
from tilec.inductor.search.searches import what_can_be_found
from tilec.inductor.search.timing import Rival
from tilec.inductor.translate import Translation, translate
from tilec.runtime import driver
from tilec.runtime.cache.fingerprint import compiler_fingerprint
from tilec.torch_private import CustomGraphPass, InferenceAwarePass, real_tensors


@dataclass
class _Site:
    """A GEMM that tilec could run."""

    name: str
    bare: Translation
    fused: Translation | None
    problem: Problem
    obstacle: str


class GemmPass(InferenceAwarePass):  # type: ignore[misc]
    def __init__(
        self,
        tunes: bool = True,
        earlier: Sequence[Any] = (),
        refusal: str = "",
        kernels: str = "",
        searches: bool = False,
    ) -> None:
        """`earlier` are the user's own passes, whose place this one takes. A `refusal` is why it takes no GEMM."""
        self.kernels = kernels
        """Which of Inductor's generated kernels tilec compiles. It is kept here as this is part of the graph's key."""
        self._tunes, self._earlier, self._refusal, self._searches = tunes, earlier, refusal, searches

    def __call__(self, graph: Any, **context: Any) -> None:
        for earlier in self._earlier:
            earlier(graph, **(context if isinstance(earlier, InferenceAwarePass) else {}))
        if self.kernels:
            take_attention(graph)
        if self._searches:
            take_regions(graph, self._rivals(_find_sites(graph, self._refusal, lambda entry: None)))
        sites = _find_sites(graph, self._refusal, record)
        timings = self._time(sites)
        replaced: dict[Any, Any] = {}
        for site in sites:
            try:
                record(_apply(site, timings.get(site.problem), replaced))
            except Exception as error:
                record(Entry(site.name, "inductor", reason=f"tilec could not rewrite it: {first_line(error)}"))

    def _time(self, sites: Sequence[_Site]) -> dict[Problem, Timings]:
        with real_tensors():
            return time_all([site.problem for site in sites if self._tunes and _can_time(site.problem.device)])

    def _rivals(self, sites: Sequence[_Site]) -> Rivals:
        timings, rivals = self._time(sites), dict[Any, Rival | None]()
        for site in sites:
            with real_tensors(), contextlib.suppress(Exception):  # It comes up again in `_apply`, and is reported.
                times = timings.get(site.problem)
                choice = times and choose(site.problem, times, _epilogue_share(site))
                rivals[site.bare.region.gemm.node] = choice and Rival(site.problem, choice.candidate)
        return rivals

    def uuid(self) -> Any:
        """Part of the key of Inductor's cache. None turns that off."""
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        if config.cache_dir() is None or not all(earlier):
            return None
        return (
            compiler_fingerprint(),
            self._tunes,
            self._refusal,
            self.kernels,
            self._searches,
            self._searches and what_can_be_found(),
            config.backend(),
            config.target(),
            *earlier,
        )


def _find_sites(graph: Any, refusal: str, note: Callable[[Entry], None]) -> list[_Site]:
    sites: list[_Site] = []
    claimed = fusion.Claims()
    for node in filter(gemms.is_gemm, graph.nodes):
        name = node.name
        try:
            name = gemms.describe(node)
            if refusal:
                raise Unsupported(refusal)
            sites.append(site := _site(name, node, claimed))
        except Unsupported as reason:
            note(Entry(name, "inductor", reason=str(reason)))
        except Exception as error:  # A graph that we misread must not fail the model.
            note(Entry(name, "inductor", reason=f"tilec could not read it: {first_line(error)}"))
        else:
            if site.fused:
                claimed.add(site.fused.region)
    return sites


def _site(name: str, node: Any, claimed: fusion.Claims) -> _Site:
    gemm, device = gemms.recognise(node), node.meta["val"].device
    gemms.check_device(device)
    bare, region = translate(fusion.alone(gemm)), fusion.fuse(gemm, claimed)
    fused = translate(region) if len(region.chain) > 1 else None
    layouts = tuple(layout_of(tensor.meta["val"]) for tensor in (fused or bare).tensors)
    return _Site(
        name, bare, fused, Problem(bare.recipe, fused.recipe if fused else None, layouts, device), region.obstacle
    )


def _can_time(device: Any) -> bool:
    return bool(device.type == "cuda" and driver.active_backend() == "cuda")


def _apply(site: _Site, timings: Timings | None, replaced: dict[Any, Any]) -> Entry:
    # An earlier rewrite may have moved one of its inputs, or one of its users.
    may_fuse = site.fused is not None and site.fused.region.is_in_order(replaced)
    with real_tensors():
        if timings is None:
            choice = Choice(next(each for each in site.problem.candidates() if may_fuse or not each.is_fused))
        else:
            choice = choose(site.problem, timings, _epilogue_share(site), may_fuse)
    microseconds = timings.microseconds if timings else {}
    if choice.candidate is None:
        return Entry(site.name, "inductor", speedup=choice.speedup, reason=choice.reason, microseconds=microseconds)
    chosen = site.fused if site.fused and choice.candidate.is_fused else site.bare
    schedule, operations = choice.candidate.schedule, chosen.operations
    notes = [choice.reason, site.obstacle and f"the epilogue ends where {site.obstacle}"]
    notes.append("it is faster unfused" if may_fuse and chosen is site.bare else "")
    rewrite(chosen, schedule, replaced)
    reason = "; ".join(filter(None, notes))
    return Entry(site.name, "tilec", str(schedule), operations, choice.speedup, reason, microseconds)


def _epilogue_share(site: _Site) -> float:
    """The share of its time alone that an unfused epilogue costs. Inside another kernel, it only reads its inputs."""
    if site.fused is None or site.fused.region.needs_own_kernel:
        return 1.0
    inputs = site.problem.layouts[len(site.bare.tensors) :]
    read = sum(math.prod(layout.shape) * getattr(torch, layout.dtype).itemsize for layout in inputs)
    result = site.bare.region.gemm.node.meta["val"]
    return float(read / (read + 2 * math.prod(layout_of(result).shape) * result.element_size()))
