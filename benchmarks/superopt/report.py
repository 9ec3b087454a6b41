"""Prints what the workers found."""

import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.superopt.cases import TOLERANCE

Record = dict[str, Any]


def print_report(records: Sequence[Record], with_candidates: bool) -> None:
    def of_kind(kind: str) -> list[Record]:
        return [record for record in records if record["kind"] == kind]

    cases = sorted({record["case"] for record in records if "case" in record})
    for case in cases:
        candidates = sorted((each for each in of_kind("candidate") if each["case"] == case), key=lambda c: c["cold"])
        print(f"{case}: {len(candidates)} candidates; µs in a graph, on a stream, and by the model")
        for place, each in enumerate(candidates):
            is_wrong = not each["error"] < TOLERANCE
            if with_candidates or is_wrong or not place:
                verdict = f" WRONG by {each['error']:.2g}" * is_wrong
                print(f" {each['cold']:.2f} {each['stream']:.1f} {each['model']:.1f} {each['sizes']}{verdict}")
    for failure in {(each["side"], each["case"]): each for each in of_kind("failure")}.values():
        print(f"{failure['side']} failed at {failure['case']}: {failure['text'][-600:]}")

    machine = next(iter(of_kind("machine")), None)
    if machine:
        print(f"\n{machine['card']}, torch {machine['torch']}; it reads {machine['bytes_per_us'] / 1e3:.0f} GB/s")
    print("| Case | tilec µs | torch.compile µs | Ratio | Reading µs | tilec / reading | Ratio, warm L2 | Errors |")
    print("|---" * 8 + "|")
    results, ratios = {(each["case"], each["side"]): each for each in of_kind("result")}, {}
    for case in cases:
        ours, theirs = results.get((case, "tilec")), results.get((case, "torch"))
        if not ours or not theirs or not ours["error"] < TOLERANCE:
            print(f"| {case} | {_cell(ours)} | {_cell(theirs)} | | | | | {ours['error'] if ours else ''} |")
            continue
        ratios[case] = theirs["cold"] / ours["cold"]
        reading = ours["bytes"] / machine["bytes_per_us"] if machine else float("nan")
        cells = [
            case,
            _cell(ours),
            _cell(theirs),
            *(f"{x:.2f}" for x in (ratios[case], reading, ours["cold"] / reading)),
        ]
        cells += [f"{theirs['warm'] / ours['warm']:.2f}", f"{ours['error']:.0e}, {theirs['error']:.0e}"]
        print(f"| {' | '.join(cells)} |")
    if ratios:
        print(f"Geometric mean of {len(ratios)} ratios: {statistics.geometric_mean(ratios.values()):.2f}")
    if not all(each["is_quiet"] for each in results.values()):
        print("* Timed while other processes were compiling.")


def _cell(result: Record | None) -> str:
    return f"{result['cold']:.2f}{'*' * (not result['is_quiet'])}" if result else "none"
