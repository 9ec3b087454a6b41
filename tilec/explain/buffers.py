"""What lies where in a kernel's shared memory."""

from dataclasses import dataclass

from mlir import ir

from tilec.analysis.shared_memory import owned_bytes
from tilec.errors import SourceLocation
from tilec.ir import hardware
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import ConvertLayout, Ring, RingBuffer, TmaStore, ToShared
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of
from tilec.ir.ops import Histogram, Reduce, Scan
from tilec.ir.traverse import users, walk
from tilec.ir.types import element_name, is_buffer, is_tile, shape_of

_PURPOSES: dict[type[Op], str] = {
    ToShared: "operand",
    TmaStore: "staging for a TMA store of",
    ConvertLayout: "change of layout of",
    Reduce: "partial results of a reduction of",
    Scan: "partial results of a scan of",
    Histogram: "bins of a histogram of",
}


@dataclass(frozen=True)
class Buffer:
    offset: int
    bytes: int
    purpose: str
    location: SourceLocation | None

    @property
    def end(self) -> int:
        return self.offset + self.bytes


def buffers_of(module: ir.Module) -> list[Buffer]:
    """By offset, once `allocate-shared` has run. Those that are never live together may overlap."""
    owners = [op for op in walk(kernel_of(module)) if hardware.OFFSET in op.attributes]
    buffers = [_buffer(module, op) for op in owners]
    total = attribute(module.operation, hardware.SHARED_BYTES, 0)
    first = min((attribute(op, hardware.MBARRIERS, total) for op in owners), default=total)
    if first < total:
        buffers.append(Buffer(first, total - first, "mbarriers", None))
    return sorted(buffers, key=lambda buffer: buffer.offset)


def _type_name(value: ir.Value) -> str:
    """Such as `128x64 f16`."""
    return f"{'x'.join(map(str, shape_of(value)))} {element_name(value)}".strip()


def _buffer(module: ir.Module, op: Op) -> Buffer:
    size, purpose = owned_bytes(module, op), _purpose(op)
    if (role := hardware.role_of(op)) and hardware.COPY_STRIDE in op.attributes:
        size += (role.copies - 1) * attribute(op, hardware.COPY_STRIDE)
        purpose += f", for each of {role.copies} consumers"
    return Buffer(attribute(op, hardware.OFFSET), size, purpose, source_location(op))


def _purpose(op: Op) -> str:
    if isinstance(op, Ring):
        views = [user for user in users(op.result) if isinstance(user, RingBuffer)]
        held = {view.offset: _type_name(view.result) for view in views}
        contents = " + ".join(held[offset] for offset in sorted(held))
        return f"{op.slots} stages of {contents}" if op.slots > 1 else f"loaded {contents}"
    tiles = [value for value in (*op.operands, *op.results) if is_tile(value) or is_buffer(value)]
    name = op.name.removeprefix("tile.")
    return f"{_PURPOSES.get(type(op), name + ' of')} {_type_name(tiles[0])}" if tiles else name
