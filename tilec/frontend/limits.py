"""Bounds on what one kernel may ask of the compiler, so that a runaway one is refused within seconds."""

MAX_OPS = 100_000
"""Operations, after helpers are inlined and static loops unrolled."""
MAX_STEPS = 100_000
"""Statements read, likewise."""
MAX_UNROLL = 16_384
"""Trips of one static loop or comprehension, and items of one tuple."""
MAX_CALL_DEPTH = 64
MAX_NESTING = 100
"""Run-time branches and loops inside one another. What follows a run-time exit counts as inside its branch."""
MAX_CONSTANT_BITS = 4096
