"""What the lowering knows while it walks a kernel: the lowered values, and who the running thread is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.memory import Memory
from tilec.analysis.ranges import Ranges
from tilec.backend.lowering.emitter import Condition, Emitter, Index, parsed, segments
from tilec.backend.lowering.packing import SHARED_POINTER, Packer
from tilec.errors import CompilationError
from tilec.ir import hardware
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of
from tilec.ir.traverse import walk
from tilec.ir.types import is_tile, layout_of, named
from tilec.ir.upstream import For
from tilec.layout.registers import Digit, Point, RegisterLayout
from tilec.layout.shared import SharedLayout
from tilec.targets import WARP_SIZE

FULL_MASK = -1


class Tile:
    """One thread's elements, by their offset from its origin. A scalar has one, at `()`."""

    def __init__(self, points: Sequence[Point], element: Callable[[Point], ir.Value]) -> None:
        self.points = points
        self._element = element

    def __getitem__(self, point: Point) -> ir.Value:
        return self._element(point)

    @property
    def elements(self) -> list[ir.Value]:
        return [self._element(point) for point in self.points]


@dataclass(frozen=True)
class Buffer:
    offset: Index
    layout: SharedLayout
    slot: Index = 0


@dataclass(frozen=True)
class Team:
    """The threads that run the current code together."""

    thread: Index
    warp: Index
    """Known to ptxas to be the same across a warp, so that what follows from it stays in uniform registers."""
    threads: int
    depth: int
    """Of the block in which `thread` is defined."""
    barrier: Index | None = None
    """A named barrier; without one, the team is the whole block or cluster."""
    copy: Index = 0
    is_one_thread: bool = False


Operator: TypeAlias = Callable[..., ir.Value]
"""Emits one element of a result, from one of each operand."""
PairOperator: TypeAlias = Callable[..., list[ir.Value]]
"""The same for up to two neighbours."""
Rule: TypeAlias = Callable[["Context", Any], None]
ElementRule: TypeAlias = Callable[..., ir.Value]
RULES: dict[type[Op], Rule] = {}
ELEMENT_RULES: dict[type[Op], ElementRule] = {}


def lowers(*kinds: type[Op]) -> Callable[[Rule], Rule]:
    """Registers `rule(lower, op)`, which emits one thread's code for an op and defines the op's results."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def lowers_element(*kinds: type[Op]) -> Callable[[ElementRule], ElementRule]:
    """Registers `rule(lower, op, *elements)`, which gives one element of an elementwise op's only result."""

    def register(rule: ElementRule) -> ElementRule:
        ELEMENT_RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_for(op: Op) -> Rule | None:
    """That of its class, or else of the nearest base class."""
    return next((RULES[kind] for kind in type(op).__mro__ if kind in RULES), None)


def no_rule_for(op: Op) -> CompilationError:
    message = f"{op.name} cannot be lowered; an earlier pass must replace it, or it needs a lowering rule"
    return CompilationError(message, source_location(op))


def points_of(value: ir.Value) -> Sequence[Point]:
    return layout_of(value).values if is_tile(value) else [()]


def paired_points_of(value: ir.Value) -> Sequence[Point]:
    return layout_of(value).paired_values if is_tile(value) else [()]


class Context:
    def __init__(self, module: ir.Module, entry: ir.Block, threads: int) -> None:
        self.module = module
        self.options = options_of(module)
        self.gpu = self.options.gpu
        self.ranges, self.memory, self.contiguity = Ranges(module), Memory(module), cached(Contiguity, module)
        self.emit = Emitter(entry)
        self.pack = Packer(self.emit)
        self.values: dict[ir.Value, Any] = {}
        self.declarations: dict[str, str] = {}
        """Functions and globals that the kernel refers to, as text, by symbol."""
        self.tensor_maps: dict[int, ir.Value] = {}
        self.exchanges: dict[Op, ir.Value] = {}
        """For each reduction across a cluster, the cell that counts how often it has run."""
        self.awaits_cluster: Op | None = None
        """The reduction that waits for the cluster to have set up its mbarriers, if the prologue does not."""
        self.span_starts: dict[int, ir.Value] = {}
        """The clock at the start of each span that is probed."""
        self.track: ir.Value | None = None
        """Under a profile's timeline, the cell with the place of the next record."""
        self.grid: Sequence[ir.Value] = ()
        self.blocks_per_program = hardware.blocks_per_program(module)
        self.loop_count = len(walk(kernel_of(module), For))
        self._boundaries = 0
        thread: Index = self.special("tid.x")
        if self.blocks_per_program > 1:
            thread = self.emit.add(thread, self.emit.mul(self.special("cluster.ctarank"), threads))
        warp = self.shuffle_word(self.emit.value(self.emit.div(thread, WARP_SIZE)), 0, "idx")
        self.team = Team(thread, warp, threads * self.blocks_per_program, depth=1)
        self.programs_per_block = hardware.programs_per_block(module)
        self.place_in_block: Index = 0
        """Which of the block's programs this thread belongs to."""
        if self.programs_per_block > 1:
            self.place_in_block, self.team = warp, Team(self.lane, 0, WARP_SIZE, depth=1)
        self._first_byte = self.emit.mul(self.place_in_block, attribute(module.operation, hardware.SHARED_BYTES))

    def __getitem__(self, value: ir.Value) -> Any:
        return self.values[value]

    def scalar(self, value: ir.Value) -> ir.Value:
        return self.values[value][()]

    def define(self, value: ir.Value, elements: Iterable[ir.Value]) -> None:
        points = points_of(value)
        self.values[value] = Tile(points, dict(zip(points, elements, strict=True)).__getitem__)

    def define_by(self, value: ir.Value, element: Callable[[Point], ir.Value]) -> None:
        self.define(value, map(element, points_of(value)))

    def special(self, name: str) -> ir.Value:
        return self.emit.nullary(f"nvvm.read.ptx.sreg.{name}", self.emit.i32)

    def digit(self, digit: Digit, uniform: bool = False) -> Index:
        emit, team = self.emit, self.team
        index, unit = (team.warp, digit.unit // WARP_SIZE) if uniform else (team.thread, digit.unit)
        with emit.outside(team.depth):
            return emit.rem(emit.div(index, unit), digit.mode.extent)

    def origin(self, digits: Sequence[Digit], rank: int, uniform: bool = False) -> tuple[Index, ...]:
        """The coordinates that these digits of the thread's index stand for."""

        def along(axis: int) -> Index:
            terms = (emit.mul(self.digit(d, uniform), d.mode.stride) for d in digits if d.mode.axis == axis)
            return emit.add(*terms)

        emit = self.emit
        with emit.outside(self.team.depth):
            return tuple(emit.remember((tuple(digits), rank, uniform), lambda: list(map(along, range(rank)))))

    def thread_origin(self, layout: RegisterLayout) -> tuple[Index, ...]:
        return self.origin(layout.digits, len(layout.shape))

    def warp_origin(self, layout: RegisterLayout) -> tuple[Index, ...]:
        return self.origin([digit for digit in layout.digits if not digit.is_lane], len(layout.shape), uniform=True)

    def are_zero(self, digits: Iterable[Digit]) -> Condition:
        return self.emit.both(*(self.emit.compare("eq", self.digit(digit), 0) for digit in digits))

    def owns(self, value: ir.Value) -> Condition:
        """Whether this thread is the one, among those with the same elements, that acts on them."""
        if not is_tile(value):
            return self.emit.compare("eq", self.team.thread, 0)
        return self.are_zero(digit for digit in layout_of(value).digits if digit.mode.is_replicated)

    @property
    def lane(self) -> Index:
        with self.emit.outside(1):
            return self.emit.rem(self.special("tid.x"), WARP_SIZE)

    def elected(self) -> Condition:
        """One lane of the warp, always the same. ptxas knows that it is alone, unlike a lane picked by number."""
        return True if self.team.is_one_thread else self.emit.op("nvvm.elect.sync", [], [self.emit.i1]).result

    def leads(self) -> Condition:
        if self.team.is_one_thread:
            return True
        return self.emit.both(self.elected(), self.emit.compare("eq", self.team.warp, 0))

    def shuffle_word(self, word: ir.Value, lane: Index, kind: str) -> ir.Value:
        emit = self.emit
        operands = [emit.value(FULL_MASK), word, emit.value(lane), emit.value(0 if kind == "up" else WARP_SIZE - 1)]
        return emit.op("nvvm.shfl.sync", operands, [emit.i32], kind=parsed(f"#nvvm<shfl_kind {kind}>")).result

    def shuffle(self, value: ir.Value, lane: Index, kind: str) -> ir.Value:
        words = [self.shuffle_word(word, lane, kind) for word in self.pack.full_words(value)]
        return self.pack.from_full_words(words, value.type)

    def sync_warp(self) -> None:
        self.emit.op("nvvm.bar.warp.sync", [self.emit.value(FULL_MASK)])

    def sync_cluster(self) -> None:
        self.emit.op("nvvm.cluster.arrive")
        self.emit.op("nvvm.cluster.wait")

    def sync_named(self, barrier: Index, threads: int) -> None:
        # Not `nvvm.barrier`, whose printed form MLIR cannot read back once it has a location.
        self.emit.ptx(f"bar.sync $0, {threads};", ["r"], [self.emit.value(barrier)])

    def sync(self) -> None:
        emit, team = self.emit, self.team
        if team.is_one_thread:
            return
        if team.barrier is not None:
            self.sync_named(team.barrier, team.threads)
        elif team.threads == WARP_SIZE:
            self.sync_warp()
        elif self.blocks_per_program > 1:
            self.sync_cluster()
        else:
            emit.op("nvvm.barrier0")

    def opaque_zero(self, kind: int = 0) -> ir.Value:
        """Neither LLVM nor ptxas knows that it is zero, or that two kinds are equal."""
        emit, text = self.emit, f"shr.u32 $0, $1, {16 + kind % 16};"  # A grid has fewer than 2**16 rows.
        return emit.remember(text, lambda: emit.ptx(text, ["=r", "r"], [self.special("nctaid.y")], [emit.i32])[0])

    def end_basic_block(self) -> None:
        """Emits a branch that is never taken, and that ptxas moves nothing across. Each differs, to stay unmerged."""
        text = f"{{ .reg .pred p; setp.eq.s32 p, $0, {-self._boundaries}; @p trap; }}"
        self._boundaries += 1
        self.emit.ptx(text, ["r"], [self.special("nctaid.x")])

    def fence_shared_proxy(self) -> None:
        """Orders earlier accesses by threads to shared memory before later ones by wgmma and TMA."""
        kind, space = parsed("#nvvm.proxy_kind<async.shared>"), parsed("#nvvm.shared_space<cta>")
        self.emit.op("nvvm.fence.proxy", kind=kind, space=space)

    def shared(self, offset: Index, displacement: int = 0) -> ir.Value:
        """A pointer into shared memory. The displacement is kept apart, to become the instruction's immediate."""
        base = self.emit.nullary("llvm.mlir.addressof", named(SHARED_POINTER), global_name=parsed("@smem"))
        with self.emit.outside(1):
            base = self.emit.offset(base, self._first_byte)
        return self.emit.offset(self.emit.offset(base, offset), displacement)

    def shared_address(self, offset: Index) -> ir.Value:
        return self.emit.pure("llvm.ptrtoint", [self.shared(offset)], self.emit.i32)

    def allocation(self, op: Op) -> Index:
        copy = self.emit.mul(self.team.copy, attribute(op, hardware.COPY_STRIDE, 0))
        return self.emit.add(attribute(op, hardware.OFFSET), copy)

    def call(self, symbol: str, operands: Sequence[ir.Value], result: ir.Type | None) -> ir.Operation:
        signature = f"({', '.join(str(operand.type) for operand in operands)}){f' -> {result}' if result else ''}"
        self.declarations[symbol] = f"llvm.func @{symbol}{signature}"
        return self.emit.op(
            "llvm.call", operands, [result] if result else [], callee=parsed(f"@{symbol}"),
            operandSegmentSizes=segments(len(operands), 0), op_bundle_sizes=parsed("array<i32>"),
        )  # fmt: skip
