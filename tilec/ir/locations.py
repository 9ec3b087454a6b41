"""Between MLIR's locations and the ones in error messages."""

from dataclasses import replace

from mlir import ir

from tilec.errors import SourceLocation


def to_mlir(location: SourceLocation) -> ir.Location:
    end = max(location.end_column, location.column)
    here = ir.Location.file(location.file, location.line, location.column, location.line, end)
    return ir.Location.callsite(here, [to_mlir(location.caller)]) if location.caller else here


def from_mlir(location: ir.Location) -> SourceLocation | None:
    if location.is_a_file():
        return SourceLocation(location.filename, location.start_line, location.start_col, location.end_col)
    if location.is_a_callsite():
        callee, caller = from_mlir(location.callee), from_mlir(location.caller)
        return replace(callee, caller=caller) if callee else caller
    if location.is_a_fused():
        return next(filter(None, map(from_mlir, location.locations)), None)
    if location.is_a_name():
        return from_mlir(location.child_loc)
    return None


def source_location(op: ir.Operation) -> SourceLocation | None:
    return from_mlir(op.location)
