"""An mbarrier in shared memory, and what other blocks of a cluster can do to it."""

from mlir import ir

from tilec.backend.lowering.context import Context
from tilec.backend.lowering.emitter import Index
from tilec.ir.types import named

CLUSTER_POINTER = "!llvm.ptr<7>"
# NVVM's op loops with a plain branch, after which ptxas no longer trusts the warp to keep uniform registers.
_WAIT = "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra.uni WAIT; }"


class Mbarrier:
    def __init__(self, lower: Context, offset: Index) -> None:
        self._lower, self._emit, self._offset = lower, lower.emit, offset
        self.pointer = lower.shared(offset)

    @property
    def address(self) -> ir.Value:
        return self._lower.shared_address(self._offset)

    def initialize(self, arrivals: int) -> None:
        self._emit.op("nvvm.mbarrier.init", [self.pointer, self._emit.value(arrivals)])

    def wait(self, parity: Index) -> None:
        self._emit.ptx(_WAIT, "rr", [self.address, self._emit.value(parity)])

    def arrive(self) -> None:
        self._emit.op("nvvm.mbarrier.arrive", [self.pointer])

    def arrive_expecting(self, size: int) -> None:
        self._emit.op("nvvm.mbarrier.arrive.expect_tx", [self.pointer, self._emit.value(size)])

    def expect(self, size: int) -> None:
        self._emit.op("nvvm.mbarrier.expect_tx", [self.pointer, self._emit.value(size)])

    def await_copies(self) -> None:
        """Keeps the phase open until this thread's `cp.async` copies have landed."""
        self._emit.op("nvvm.cp.async.mbarrier.arrive", [self.pointer])

    def _remote(self, offset: Index, block: Index) -> ir.Value:
        emit = self._emit
        pointer = emit.op("nvvm.mapa", [self._lower.shared(offset), emit.value(block)], [named(CLUSTER_POINTER)]).result
        return emit.pure("llvm.ptrtoint", [pointer], emit.i32)

    def arrive_in(self, block: Index) -> None:
        self._emit.ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", ["r"], [self._remote(self._offset, block)])

    def send(self, block: Index, offset: Index, word: ir.Value) -> None:
        """Stores a word in a block's shared memory, and counts its bytes on that block's copy of this barrier."""
        operands = [self._remote(offset, block), word, self._remote(self._offset, block)]
        self._emit.ptx(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];", "rrr", operands
        )
