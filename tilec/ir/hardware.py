"""What the passes have decided about blocks, warps and tensor maps, as the IR records it."""

from dataclasses import dataclass
from typing import TypeGuard

from mlir import ir

from tilec.ir.context import per_context
from tilec.ir.declare import Op, attribute, plain_data
from tilec.ir.gpu_ops import AnyMma, Fetch, Ring, RingAcquire, RingBuffer, Role, TmaLoad, TmaStore, Transposed
from tilec.ir.module import options_of, record
from tilec.ir.ops import Load
from tilec.ir.traverse import ancestors, constant_of, counts_trips, producer, users, walk
from tilec.ir.types import bits_of, element_name, is_buffer, shape_of
from tilec.ir.upstream import For, If
from tilec.launch_plan import Formula
from tilec.layout.tiling import WGMMA, Tiling
from tilec.targets import WARP_SIZE

# On the module.
PERSISTENT = "tile.persistent"
GRID_RANK = "tile.grid_rank"
MULTICAST = "tile.multicast"
BLOCKS_PER_PROGRAM, CLUSTER_IS_ASKED = "tile.blocks_per_program", "tile.cluster_is_asked"
PROGRAMS_PER_BLOCK = "tile.programs_per_block"
PLANS, PLANNED_BLOCKS, SPARE_REGISTERS = "tile.plans", "tile.planned_blocks", "tile.spare_registers"
PLANNED_PRODUCER = "tile.planned_producer"
CROWDED = "tile.crowded"
"""On a consumer role whose tiles leave too few registers for the rest."""
TIMELINE = "tile.timeline"
"""On the module: the address of the table that probes write."""
SITE, SITE_START = "tile.site", "tile.site_start"
"""On the last and the first op of a span that is probed: its number, from 1."""
FOLLOWS_GRID = "tile.follows_grid"
RESIDENT_BLOCKS, BUDGET = "tile.resident_blocks", "tile.budget"
SHARED_BYTES = "tile.shared_bytes"
NOT_NEGATIVE = "tile.not_negative"
VIEWS = "tile.views"
# On a lowered module: its parameters, and its `LaunchPlan`.
INTERFACE, LAUNCH = "tile.interface", "tile.launch"
# On the loop over programs, and on a loop whose depth of prefetch the user chose.
PROGRAMS = "tile.programs"
NUM_STAGES = "tile.num_stages"
# On a loop whose bounds differ by at most a constant, unless they wrap. So only speed may rest on it.
MOST_TRIPS = "tile.most_trips"
# On a quotient, a remainder or an extension whose first operand `prove-signs` found not to be negative.
OPERAND_NOT_NEGATIVE = "tile.operand_not_negative"
# On a product that a loop carried before it was unrolled.
UNFUSED = "tile.unfused"
# On the last of the loads that a trip should start before it waits for any.
LAST_TO_START = "tile.last_to_start"
# On a copy that should bring the rest of each line into L2, for the trips that follow.
WHOLE_LINES = "tile.whole_lines"
# On an `arith.extf` that is repeated to save registers: a number that keeps it from being merged with the others.
REMATERIALIZED = "tile.rematerialized"
# On an op that moves a tile too large for shared memory: the shape of the part that is there at one time.
WINDOW = "tile.window"
# On an op that owns shared memory: where it lies, how far on a second consumer's is, and where its mbarriers are.
OFFSET, COPY_STRIDE, MBARRIERS = "tile.offset", "tile.copy_stride", "tile.mbarriers"


def role_entering(branch: Op) -> Role | None:
    """If the op is the branch that only some warps take."""
    return producer(branch.condition, Role) if isinstance(branch, If) else None


def role_of(op: Op) -> Role | None:
    """The warps that run an op, unless they all do."""
    return next(filter(None, map(role_entering, ancestors(op))), None)


def producer_role(kernel: Op) -> Role | None:
    return next((role for role in walk(kernel, Role) if role.role == "producer"), None)


def consumer_role(kernel: Op) -> Role | None:
    return next((role for role in walk(kernel, Role) if role.role == "consumer"), None)


def blocks_per_program(module: ir.Module) -> int:
    return int(attribute(module.operation, BLOCKS_PER_PROGRAM, 1))


def programs_per_block(module: ir.Module) -> int:
    """More than one only where each is a single warp."""
    return int(attribute(module.operation, PROGRAMS_PER_BLOCK, 1))


def most_trips(loop: Op) -> int | None:
    if not isinstance(loop, For) or not counts_trips(loop):
        return None
    trips = constant_of(loop.stop)
    return attribute(loop, MOST_TRIPS) if trips is None else max(int(trips), 0)


def loads_bytes_by_the_word(load: Load) -> bool:
    """Whether each four of a thread's elements, in row-major order, arrive in one register."""
    is_along_rows = load.along == len(shape_of(load.result)) - 1
    return bits_of(load.result) == 8 and load.vector >= 4 and is_along_rows and not load.staged


def threads_of(module: ir.Module, op: Op) -> int:
    """How many threads run an op together."""
    role = role_of(op)
    return (role.warps if role else options_of(module).num_warps * blocks_per_program(module)) * WARP_SIZE


def is_wgmma(op: Op | None) -> TypeGuard[AnyMma]:
    return isinstance(op, AnyMma) and op.unit == WGMMA


def tiling_of(op: AnyMma | TmaStore, threads: int) -> Tiling:
    """Of an mma, or of the wgmma whose layout a TMA store takes."""
    down, across = op.grid
    if isinstance(op, TmaStore):
        rows, columns = shape_of(op.value)
        return Tiling(WGMMA, "f16", (rows, columns, 16), (down, across), threads)
    rows, depth = shape_of(op.a)
    return Tiling(op.unit, element_name(op.a), (rows, shape_of(op.result)[1], depth), (down, across), threads, op.k_run)


def storage_of(buffer: ir.Value) -> Op:
    """The `tile.ring`, `tile.to_shared` or `tile.fetch` that owns a buffer's bytes."""
    op = producer(buffer)
    assert op is not None, "buffers do not pass through control flow"
    return op.ring if isinstance(op, RingBuffer) else storage_of(op.source) if isinstance(op, Transposed) else op


def accessors(storage: ir.Value) -> list[Op]:
    """The ops that use a buffer or a ring, directly or through views."""
    found = []
    for user in users(storage):
        is_view = len(user.results) == 1 and is_buffer(user.result)
        found += accessors(user.result) if is_view else [user]
    return found


def is_specialized(ring: Ring) -> bool:
    """Whether other warps fill it than read it."""
    roles = (role_of(op) for op in users(ring.result) if isinstance(op, RingAcquire))
    return any(role and role.role == "producer" for role in roles)


@dataclass(frozen=True)
class View:
    """A tensor map, short of its box. `parameter` is the pointer that it looks into."""

    parameter: int
    contiguous_axis: int
    address: Formula
    extents: list[Formula]
    strides: list[Formula]


def add_view(module: ir.Module, view: View) -> int:
    """Each has a number, since two accesses with equal views may need different boxes."""
    return record(module, VIEWS, {"number": len(attribute(module.operation, VIEWS, ())), **vars(view)})


def view_of(module: ir.Module, op: Fetch | TmaLoad | TmaStore) -> View:
    return _view(attribute(module.operation, VIEWS)[op.map])


@per_context
def _view(stored: ir.Attribute) -> View:
    entry = plain_data(stored)
    del entry["number"]
    return View(**entry)
