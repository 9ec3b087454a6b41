"""Reads the clock around marked ops, for `tilec profile --timeline`. It comes after every decision of the compiler.

The first warp of each warpgroup on multiprocessor 0, or in block 0, takes a *track*: a column in a table of records of
four words. Row 0 counts the tracks taken, row 1 has each one's start, row 2 its end, and later rows its waits.
"""

import contextlib
from collections.abc import Iterator

from tilec.backend.lowering.context import Context
from tilec.ir import hardware
from tilec.ir.declare import Op, attribute

TRACKS, ROWS, RECORD_BYTES = 1024, 8192, 16
_ROW, _END = TRACKS * RECORD_BYTES, TRACKS * RECORD_BYTES * ROWS
_NO_TRACK = _END + _ROW
_SHORTEST_WAIT = 48
"""In cycles. An op that finds nothing to wait for takes about as long."""
_SCRATCH = ".reg .pred p, q; .reg .b32 a, b, c, d; .reg .b64 at;"


def _table(lower: Context) -> int:
    return int(attribute(lower.module.operation, hardware.TIMELINE, 0))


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
            mad.lo.u32 $0, $0, {RECORD_BYTES}, {3 * _ROW}; selp.u32 $0, $0, {_NO_TRACK}, q; }}"""
        (cursor,) = lower.emit.ptx(" ".join(text.split()), ["=r"], [], [lower.emit.i32])
        lower.emit.store(lower.track, lower.shuffle_word(cursor, 0, "idx"))


@contextlib.contextmanager
def probed(lower: Context, op: Op) -> Iterator[None]:
    """Records the clock before and after, and the op's number. All lanes store the same words, so none is elected."""
    if lower.track is None or not (site := attribute(op, hardware.SITE, 0)):
        yield
        return
    emit = lower.emit
    (before,) = emit.ptx("mov.u32 $0, %clock;", ["=r"], [], [emit.i32])
    yield
    text = f"""{{ {_SCRATCH} mov.u32 a, %clock; sub.u32 b, a, $2; setp.gt.u32 q, b, {_SHORTEST_WAIT};
        setp.lt.and.u32 p, $0, {_END}, q; mad.wide.u32 at, $0, 1, {_table(lower)}; mov.u32 c, {site};
        @p st.global.v4.u32 [at], {{$2, a, c, b}}; @p add.u32 $0, $0, {_ROW}; }}"""
    text = " ".join(text.split())
    emit.store(lower.track, *emit.ptx(text, ["=r", "0", "r"], [emit.load(lower.track, emit.i32), before], [emit.i32]))


def end_track(lower: Context) -> None:
    """Records the clock and the time."""
    if lower.track is not None:
        text = f"""{{ {_SCRATCH} mov.u32 a, %clock; mov.u32 b, %globaltimer_lo; setp.lt.u32 p, $0, {_NO_TRACK};
            and.b32 c, $0, {_ROW - 1}; mad.wide.u32 at, c, 1, {_table(lower) + 2 * _ROW};
            @p st.global.v2.u32 [at], {{a, b}}; }}"""
        lower.emit.ptx(" ".join(text.split()), ["r"], [lower.emit.load(lower.track, lower.emit.i32)])
