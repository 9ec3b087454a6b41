"""From choices to a case: a family writes the kernel, and the launch options are drawn apart from it."""

from tests.fuzz.case import Case
from tests.fuzz.families.attention import attention
from tests.fuzz.families.dot_graphs import dot_graphs
from tests.fuzz.families.dot_loops import dot_loops
from tests.fuzz.families.free_form import free_form
from tests.fuzz.families.locks import locks
from tests.fuzz.families.matmul import matmul
from tests.fuzz.families.rows import rows
from tests.fuzz.families.scaled_matmul import scaled_matmul
from tests.fuzz.harness import Launch
from tests.fuzz.writer import Writer
from tilec.options import FEATURES

FAMILIES = {free_form: 20, dot_graphs: 3, matmul: 9, scaled_matmul: 2, attention: 3, rows: 3, dot_loops: 5, locks: 5}
TARGETS = {"sm_90a": 3, "sm_80": 1}


def generate(choices, family=None, target=None, audit=False, crowded=False):
    """`family` and `target` are names, and replace the drawn ones. `crowded` allows grids that fill a GPU."""
    write, drawn_target = choices.weighted(FAMILIES), choices.weighted(TARGETS)
    if family:
        (write,) = (known for known in FAMILIES if known.__name__ == family)
    options = {"num_stages": choices.pick(1, 2, 3, 3, 4, 5)}
    for feature in FEATURES:
        if (setting := choices.weighted({None: 2, False: 1, True: 2})) is not None:
            options[feature] = setting
    is_given, rank = choices.chance(0.5), choices.pick(0, 0, 1, 2)
    writer = Writer(choices, audit, crowded)
    grid = write(writer)
    options |= writer.options | {"num_warps": writer.num_warps} | ({"debug": True} if audit else {})
    if is_given:
        options["planning"] = "given"
    else:  # A feature that is turned on would pin the plan.
        options = {name: value for name, value in options.items() if value is not True or name not in FEATURES}
        options |= writer.options | {"plan_rank": rank}
    return Case(write.__name__, writer.source(), Launch(grid, target or drawn_target, writer.arguments, options))
