"""Bank conflicts, against known cases and a count made byte by byte."""

from collections import Counter

import pytest

from tilec.errors import LayoutError
from tilec.layout import Layout, Swizzle, SwizzledLayout, bank_conflicts

ROWS = Layout((32, 64), (64, 1))


@pytest.mark.parametrize(
    "memory, element_bytes, vector, ways",
    [
        (Layout((32, 32), (32, 1)), 4, 1, 32),
        (Layout((32, 32), (33, 1)), 4, 1, 1),
        (Layout(32, 0), 4, 1, 1),
        (Layout(32, 1), 1, 1, 1),
        (Layout(32, 1), 8, 1, 1),
        (Layout(32, 2), 8, 1, 2),
        (ROWS, 2, 8, 8),
        (SwizzledLayout(Swizzle(2, 3, 3), ROWS), 2, 8, 2),
        (SwizzledLayout(Swizzle(3, 3, 3), ROWS), 2, 8, 1),
    ],
    ids=str,
)
def test_a_thread_to_a_row(memory, element_bytes, vector, ways):
    assert bank_conflicts(memory, element_bytes=element_bytes, vector=vector) == ways


def test_against_counting_words(rng):
    for _ in range(150):
        element_bytes, width = sorted(rng.choice([1, 2, 4, 8, 16], 2).tolist())
        vector, lanes = width // element_bytes, 128 // max(width, 4)
        extents, strides = rng.integers(1, 9, 2).tolist(), (vector * rng.integers(0, 40, 2)).tolist()
        access = Layout((tuple(extents), vector), (tuple(strides), 1))
        threads, worst = range(access[0].size), 1
        for first in threads[::lanes]:
            starts = [access(thread, 0) * element_bytes for thread in threads[first : first + lanes]]
            words = {(start + byte) // 4 for start in starts for byte in range(width)}
            worst = max(worst, *Counter(word % 32 for word in words).values())
        assert bank_conflicts(Layout(access.cosize), access, element_bytes=element_bytes, vector=vector) == worst


@pytest.mark.parametrize(
    "memory, settings, message",
    [
        (Layout((32, 32), (33, 1)), {"vector": 4}, "aligned runs of 4"),
        (Layout((32, 32)), {"vector": 2}, "aligned runs of 2"),
        (ROWS, {"vector": 8}, "not 32"),
        (ROWS, {"element_bytes": 3}, "not 3"),
        (ROWS, {"access": Layout(32)}, "two modes"),
        (ROWS, {"access": Layout((32, 65))}, "reaches index 2079"),
        (Layout(2**40), {}, "at most 2\\*\\*20"),
        (Layout(2, 2**60), {}, "below 2\\*\\*58"),
    ],
)
def test_misuse_names_its_cause(memory, settings, message):
    with pytest.raises(LayoutError, match=message):
        bank_conflicts(memory, **settings)
