"""What lies where in a kernel's shared memory."""

from dataclasses import dataclass

from mlir import ir

from tilec.errors import SourceLocation
from tilec.ir import hardware
from tilec.ir.declare import attribute
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of
from tilec.ir.traverse import users, walk
from tilec.ir.types import element_name, is_buffer, is_tile, shape_of
from tilec.analysis.shared_memory import owned_bytes

_PURPOSES = {
    "tile.to_shared": "operand",
    "tile.tma_store": "staging for a TMA store of",
    "tile.convert_layout": "change of layout of",
    "tile.reduce": "partial results of a reduction of",
    "tile.scan": "partial results of a scan of",
    "tile.histogram": "bins of a histogram of",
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


def _buffer(module: ir.Module, op: ir.Operation) -> Buffer:
    size, purpose = owned_bytes(module, op), _purpose(op)
    if (role := hardware.role_of(op)) and hardware.COPY_STRIDE in op.attributes:
        copies = attribute(role, hardware.COPIES)
        size += (copies - 1) * attribute(op, hardware.COPY_STRIDE)
        purpose += f", for each of {copies} consumers"
    return Buffer(attribute(op, hardware.OFFSET), size, purpose, source_location(op))


def _purpose(op: ir.Operation) -> str:
    if op.name == "tile.ring":
        views = [user for user in users(op.result) if user.name == "tile.ring_buffer"]
        held = {attribute(view, "offset"): _type_name(view.result) for view in views}
        slots = attribute(op, "slots")
        contents = " + ".join(held[offset] for offset in sorted(held))
        return f"{slots} stages of {contents}" if slots > 1 else f"loaded {contents}"
    tiles = [value for value in (*op.operands, *op.results) if is_tile(value) or is_buffer(value)]
    name = op.name.removeprefix("tile.")
    return f"{_PURPOSES.get(op.name, name + ' of')} {_type_name(tiles[0])}" if tiles else name
