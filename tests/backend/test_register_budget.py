"""The budget that is kept, for each thing that `ptxas` might report."""

import re

import pytest

from tilec.backend.register_budget import LOADS_STARTED, assemble_in_budget
from tilec.backend.toolkit import Cubin
from tilec.errors import OutOfResources
from tilec.launch_plan import LaunchPlan
from tilec.options import Options

PTX = ".entry kernel()\n.reqntid 256\n.minnctapersm 3\n{\n}\n"


@pytest.mark.parametrize(
    ("budget", "outcomes", "kept"),
    [
        ("any", {3: (80, 0), 4: (64, 0)}, 4),
        ("any", {3: (80, 0), 4: (64, 40)}, 3),
        ("any", {3: (80, 0), 4: None}, 3),
        ("any", {3: (56, 0), 6: (40, 40), 5: (48, 0)}, 5),
        ("near", {3: (56, 0), 5: (48, 0)}, 5),
        ("near", {3: (56, 0), 5: (48, 8)}, 3),
        ("next", {3: (80, 0), 4: (64, 0)}, 4),
        ("next", {3: (56, 0), 5: (48, 8)}, 3),
        ("next", {3: (36, 0), 7: (32, 0), 8: (32, 0)}, 7),
        ("next", {3: (136, 0), 2: (128, 20)}, 2),
        ("next", {3: (136, 0), 2: (128, 96)}, 3),
        ("looser", {3: (80, 0)}, 3),
        ("looser", {3: (80, 96), 0: (128, 0)}, 0),
        ("any", {3: (80, 96), 0: (128, 64), 1: (200, 0)}, 1),
        ("any", {3: (80, 96), 0: (128, 64), 1: (255, 80)}, 0),
        ("any", {3: (80, 96), 0: (255, 64)}, 0),
        ("fixed", {3: (80, 96)}, 3),
    ],
)
def test_the_budget_that_is_kept(budget, outcomes, kept):
    def blocks_of(ptx):
        return int(found[1]) if (found := re.search(r"minnctapersm (\d+)", ptx)) else 0

    def assemble(ptx):
        if (outcome := outcomes[blocks_of(ptx)]) is None:
            raise OutOfResources("too few registers")
        return Cubin(b"", "Used {} registers, {} bytes spill stores".format(*outcome))

    ptx, cubin = assemble_in_budget(PTX, LaunchPlan("kernel", 256, budget=budget), Options(), assemble)
    assert (blocks_of(ptx), cubin.registers) == (kept, outcomes[kept][0])


@pytest.mark.parametrize(("spilled", "registers"), [(16, 128), (96, 200)])
def test_a_second_block_is_worth_a_small_spill(spilled, registers):
    def assemble(ptx):
        outcome = (128, spilled) if "minnctapersm 2" in ptx else (200, 0)
        return Cubin(b"", "Used {} registers, {} bytes spill stores".format(*outcome))

    plan = LaunchPlan("kernel", 256, budget="looser")
    assert assemble_in_budget(PTX.replace("3", "2"), plan, Options(), assemble)[1].registers == registers


@pytest.mark.parametrize(("spilled", "registers"), [(40, 168), (48, 190)])
def test_so_is_a_third_block_of_few_warps(spilled, registers):
    def assemble(ptx):
        outcome = (168, spilled) if "minnctapersm 3" in ptx else (190, 0)
        return Cubin(b"", "Used {} registers, {} bytes spill stores".format(*outcome))

    plan = LaunchPlan("kernel", 128, budget="near")
    assert assemble_in_budget(PTX.replace("3", "1"), plan, Options(), assemble)[1].registers == registers


def test_a_tighter_budget_must_start_all_the_loads_of_a_trip():
    tried = []

    def assemble(ptx):
        tried.append("trap" in ptx)
        return Cubin(b"", "Used 80 registers, 0 bytes spill stores")

    assemble_in_budget(PTX + LOADS_STARTED, LaunchPlan("kernel", 256, budget="near"), Options(), assemble)
    assert tried == [False, True]
