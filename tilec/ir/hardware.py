"""What the passes have decided about blocks, warps and tensor maps, as the IR records it."""

from dataclasses import asdict, dataclass

from mlir import ir

from tilec.ir.declare import attribute
from tilec.ir.module import options_of, record, recorded
from tilec.ir.traverse import ancestors, producer, users, walk
from tilec.ir.types import element_name, is_buffer, shape_of
from tilec.launch_plan import Formula
from tilec.layout.tiling import WGMMA, Tiling
from tilec.target import WARP_SIZE

PRODUCER, CONSUMER = "producer", "consumer"
EXPLICIT_OPS = (
    "tile.ring",
    "tile.copy",
    "tile.mma",
    "tile.to_shared",
    "tile.from_shared",
    "tile.pin",
    "tile.is_producer",
)
"""Before `map-tensor-cores`, only `tilec.language.hopper` makes these."""

# On the module.
PERSISTENT = "tile.persistent"
GRID_RANK = "tile.grid_rank"
MULTICAST = "tile.multicast"
BLOCKS_PER_PROGRAM = "tile.blocks_per_program"
RESIDENT_BLOCKS = "tile.resident_blocks"
SHARED_BYTES = "tile.shared_bytes"
NOT_NEGATIVE = "tile.not_negative"
INTERFACE = "tile.interface"
# On the loop over programs, and on a loop whose depth of prefetch the user chose.
PROGRAMS = "tile.programs"
NUM_STAGES = "tile.num_stages"
# On a quotient, a remainder or an extension whose first operand `prove-signs` found not to be negative.
OPERAND_NOT_NEGATIVE = "tile.operand_not_negative"
# On an `arith.extf` that must not be merged with its twins: a number that differs from theirs.
AFRESH = "tile.afresh"
# On an `scf.execute_region` that only some warps run. With two copies, each has that many warps.
ROLE, WARPS, COPIES = "tile.role", "tile.warps", "tile.copies"
# On an op that owns shared memory: where it lies, how far on a second consumer's is, and where its mbarriers are.
OFFSET, COPY_STRIDE, MBARRIERS = "tile.offset", "tile.copy_stride", "tile.mbarriers"


def role_of(op: ir.Operation) -> ir.Operation | None:
    return next((outer for outer in ancestors(op) if ROLE in outer.attributes), None)


def role_named(kernel: ir.Operation, name: str) -> ir.Operation | None:
    return next((op for op in walk(kernel, "scf.execute_region") if attribute(op, ROLE) == name), None)


def blocks_per_program(module: ir.Module) -> int:
    return int(attribute(module.operation, BLOCKS_PER_PROGRAM, 1))


def threads_of(module: ir.Module, op: ir.Operation) -> int:
    """How many threads run an op together."""
    role = role_of(op)
    warps: int = attribute(role, WARPS) if role else options_of(module).num_warps * blocks_per_program(module)
    return warps * WARP_SIZE


def is_wgmma(op: ir.Operation) -> bool:
    return bool(op.name == "tile.mma" and attribute(op, "unit") == WGMMA)


def tiling_of(op: ir.Operation, threads: int) -> Tiling:
    """Of a `tile.mma`, or of the wgmma whose layout a `tile.tma_store` takes."""
    first, grid = op.operands[0], attribute(op, "grid")
    rows, columns = shape_of(first)
    if op.name == "tile.tma_store":
        return Tiling(WGMMA, "f16", (rows, columns, 16), grid, threads)
    return Tiling(attribute(op, "unit"), element_name(first), (rows, shape_of(op.result)[1], columns), grid, threads)


def storage_of(buffer: ir.Value) -> ir.Operation:
    """The `tile.ring`, `tile.to_shared` or `tile.fetch` that owns a buffer's bytes."""
    op = producer(buffer)
    assert op is not None, "buffers do not pass through control flow"
    return storage_of(op.operands[0]) if op.name in ("tile.transposed", "tile.ring_buffer") else op


def accessors(storage: ir.Value) -> list[ir.Operation]:
    """The ops that use a buffer or a ring, directly or through views."""
    found = []
    for user in users(storage):
        is_view = len(user.results) == 1 and is_buffer(user.result)
        found += accessors(user.result) if is_view else [user]
    return found


def is_specialized(ring: ir.Operation) -> bool:
    """Whether other warps fill it than read it."""
    roles = (role_of(op) for op in users(ring.result) if op.name == "tile.ring_acquire")
    return any(role and attribute(role, ROLE) == PRODUCER for role in roles)


@dataclass(frozen=True)
class View:
    """A tensor map, short of its box. `parameter` is the pointer that it looks into."""

    parameter: int
    contiguous_axis: int
    address: Formula
    extents: list[Formula]
    strides: list[Formula]


def add_view(module: ir.Module, view: View) -> int:
    entry = {"number": len(recorded(module, "tile.views")), **asdict(view)}
    return record(module, "tile.views", entry)


def view_of(module: ir.Module, op: ir.Operation) -> View:
    entry = recorded(module, "tile.views")[attribute(op, "map")]
    del entry["number"]
    return View(**entry)
