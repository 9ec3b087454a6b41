"""Inline PTX: parses it, and translates each statement with the same emitters that the NVVM ops use."""

from __future__ import annotations

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.instructions.control_flow import guarded
from tilec.emulator.simulator.op import Op
from tilec.emulator.simulator.ptx import effects, scalar
from tilec.emulator.simulator.ptx.parser import Statement, parse
from tilec.emulator.simulator.ptx.scope import Handler, Scope
from tilec.emulator.simulator.values import I1, Unsupported, Value

INSTRUCTIONS: dict[str, Handler] = {**scalar.INSTRUCTIONS, **effects.INSTRUCTIONS}
"""By the leading parts of an instruction's name. The longest match wins."""


def translate_inline_asm(b: Builder, op: Op) -> Value:
    scope = Scope(b, op)
    skipping_to = None
    for statement in parse(op.get("asm_string")):
        if skipping_to in statement.labels:
            skipping_to = None
        if skipping_to or not statement.parts:
            continue
        try:
            guard = None if statement.guard is None else scope.read(statement.guard, I1)
            always = True if guard is None else b.known(guard)
            if always is not None and not always:
                continue
            if statement.parts[0] == "bra" and always:
                # A loop around try_wait comes down to this, since try_wait here returns only when it succeeds.
                (skipping_to,) = statement.operands
                continue
            handler = _find_handler(statement)
            with guarded(b, None if statement.parts[0] in scalar.INSTRUCTIONS else guard):
                handler(scope, statement)
            scope.end_statement(guard)
        except Unsupported as unsupported:
            raise Unsupported(f"the PTX `{statement.text}`: it does not know {unsupported}") from None
        except (ValueError, TypeError, LookupError):
            raise Unsupported(f"the PTX `{statement.text}`: it does not know this form") from None
    if skipping_to:
        raise Unsupported(f"inline PTX that loops back to {skipping_to}")
    return scope.outputs()


def _find_handler(statement: Statement) -> Handler:
    for length in range(len(statement.parts), 0, -1):
        if handler := INSTRUCTIONS.get(".".join(statement.parts[:length])):
            return handler
    raise Unsupported("this instruction")
