"""Reads the clock around marked ops, for `tilec profile --timeline`. It comes after every decision of the compiler.

The first warp of each warpgroup on multiprocessor 0, or in block 0, takes a *track*: a column in a table of records of
four words. Row 0 counts the tracks taken, row 1 has each one's start, row 2 its end, and later rows its waits. A
track's cursor is the low word of its next record's address, so the table must lie within one span of 4 GiB.
"""

import contextlib
from collections.abc import Iterator

from mlir import ir

from tilec.backend.lowering.context import Context
from tilec.backend.lowering.emitter import Index
from tilec.backend.lowering.mbarriers import Mbarrier
from tilec.ir import hardware
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import RingUse

TRACKS, ROWS, RECORD_BYTES = 1024, 8192, 16
_ROW, _END = TRACKS * RECORD_BYTES, TRACKS * RECORD_BYTES * ROWS
_NO_TRACK = _END + _ROW
_SPAN = 1 << 32
_SCRATCH = ".reg .pred p, q; .reg .b32 a, b, c, d; .reg .b64 at;"


def _table(lower: Context) -> int:
    return int(attribute(lower.module.operation, hardware.TIMELINE, 0))


def is_within_one_span(table: int) -> bool:
    return table % _SPAN + _NO_TRACK < _SPAN


def start_track(lower: Context) -> None:
    """Records the clock, the time in nanoseconds, the multiprocessor and the warp."""
    if table := _table(lower):
        lower.track = lower.emit.cell()
        text = f"""{{ {_SCRATCH}
            mov.u32 a, %ctaid.x; mov.u32 b, %ctaid.y; mov.u32 c, %ctaid.z; or.b32 a, a, b; or.b32 a, a, c;
            mov.u32 c, %smid; min.u32 a, a, c; mov.u32 d, %tid.x; and.b32 b, d, 127; or.b32 a, a, b;
            setp.eq.u32 p, a, 0; mov.u32 a, %clock; mov.u32 b, %globaltimer_lo; shr.u32 d, d, 5;
            mov.u32 $0, {TRACKS}; mov.u64 at, {table}; @p atom.global.add.u32 $0, [at], 1;
            setp.lt.u32 q, $0, {TRACKS}; mad.wide.u32 at, $0, {RECORD_BYTES}, at;
            @q st.global.v4.u32 [at + {_ROW}], {{a, b, c, d}};
            mad.lo.u32 $0, $0, {RECORD_BYTES}, {table % _SPAN + 3 * _ROW};
            selp.u32 $0, $0, {table % _SPAN + _NO_TRACK}, q; }}"""
        (cursor,) = lower.emit.ptx(" ".join(text.split()), ["=r"], [], [lower.emit.i32])
        lower.emit.store(lower.track, lower.shuffle_word(cursor, 0, "idx"))


def _site(lower: Context, op: Op | None, mark: str = hardware.SITE) -> int:
    return 0 if lower.track is None or op is None else int(attribute(op, mark, 0))


def _record(lower: Context, site: int, before: str) -> str:
    """Only the store waits for the clock. All lanes store the same words, so none is elected. The last is unused."""
    high, low = divmod(_table(lower), _SPAN)
    return f"""setp.lt.u32 p, $0, {low + _END}; mov.u32 c, {high}; mov.b64 at, {{$0, c}}; mov.u32 c, {site};
        mov.u32 a, %clock; @p st.global.v4.u32 [at], {{{before}, a, c, d}}; @p add.u32 $0, $0, {_ROW};"""


def _advance(lower: Context, text: str, *inputs: ir.Value) -> None:
    emit, constraints = lower.emit, ["=r", "0", *["r"] * len(inputs)]
    assert lower.track is not None
    text = " ".join(f"{{ {_SCRATCH} {text} }}".split())
    emit.store(lower.track, *emit.ptx(text, constraints, [emit.load(lower.track, emit.i32), *inputs], [emit.i32]))


@contextlib.contextmanager
def probed(lower: Context, op: Op) -> Iterator[None]:
    """Records the clock before a span's first op and after its last, and its number."""
    if isinstance(op, RingUse) and op.ring.signal == "mbarriers":
        yield
        return
    if site := _site(lower, op, hardware.SITE_START):
        (lower.span_starts[site],) = lower.emit.ptx("mov.u32 $0, %clock;", ["=r"], [], [lower.emit.i32])
    yield
    if site := _site(lower, op):
        _advance(lower, _record(lower, site, "$2"), lower.span_starts[site])


def await_phase(lower: Context, op: Op | None, mbarrier: Mbarrier, parity: Index) -> None:
    """Waits for an mbarrier. A probe costs nothing where the phase is over already."""
    if not (site := _site(lower, op)):
        mbarrier.wait(parity)
        return
    text = f"""mbarrier.test_wait.parity.shared::cta.b64 q, [$2], $3; @q bra.uni OVER; mov.u32 b, %clock;
        WAIT: mbarrier.try_wait.parity.shared::cta.b64 q, [$2], $3; @!q bra.uni WAIT;
        {_record(lower, site, "b")} OVER:"""
    _advance(lower, text, mbarrier.address, lower.emit.value(parity))


def end_track(lower: Context) -> None:
    """Records the clock and the time."""
    if lower.track is not None:
        text = f"""{{ {_SCRATCH} mov.u32 a, %clock; mov.u32 b, %globaltimer_lo;
            sub.u32 c, $0, {_table(lower) % _SPAN}; setp.lt.u32 p, c, {_NO_TRACK}; and.b32 c, c, {_ROW - 1};
            mad.wide.u32 at, c, 1, {_table(lower) + 2 * _ROW}; @p st.global.v2.u32 [at], {{a, b}}; }}"""
        lower.emit.ptx(" ".join(text.split()), ["r"], [lower.emit.load(lower.track, lower.emit.i32)])
