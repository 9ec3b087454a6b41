"""The forms that the passes count on."""

import re


def test_an_early_return_is_one_branch_without_flags(translate):
    text = translate("""
        if tl.program_id(0) >= n:
            return
        x = tl.load(p)
        tl.store(p, x + 1)
    """)
    assert len(re.findall(r"^\s*scf\.if", text, re.M)) == text.count("scf.if") == 1
    assert "else" not in text and "select" not in text


def test_a_loop_carries_only_what_changes(translate):
    text = translate("""
        block = tl.make_block_ptr(p, (n, n), (n, 1), (0, 0), (4, 4), (1, 0))
        total, unchanged = tl.zeros((4, 4), tl.float32), n
        for i in tl.range(n, num_stages=5):
            if i == 3:
                continue
            scratch = tl.load(block)
            total += scratch
            block = tl.advance(block, (0, 4))
            if False:
                unchanged = 0
    """)
    assert re.search(r"scf\.for .* -> \(tensor<4x4xf32>, i32\)", text) and "tile.num_stages = 5" in text


def test_a_step_known_to_be_positive_needs_no_trip_count(translate):
    assert "arith.div" not in translate(
        "for i in range(tl.program_id(0), n, 2 * tl.num_programs(0)): tl.store(p + i, 0)"
    )


def test_reductions_share_a_combiner_of_one_op(translate):
    text = translate("x = tl.load(p + tl.arange(0, 8))\ntl.store(p, tl.sum(x) + tl.sum(x * x) + tl.max(x))")
    bodies = re.findall(r"func\.func private.*\n\s*%\w+ = (\S+).*\n\s*return", text)
    assert bodies == ["arith.addf", "arith.maxnumf"] and text.count("func.func") == 3


def test_a_hint_that_stands_alone_applies_to_its_variable(translate):
    text = translate("tl.multiple_of(n, 8)\ntl.store(p + n, 0)")
    hinted = re.search(r'(%\w+) = "tile.hint"', text)[1]
    assert re.search(rf'"tile.addptr"\(%\w+, {hinted}\)', text)


def test_every_op_has_a_location_and_helpers_have_their_callers(translate):
    text = translate("tl.store(p, twice(n))", "@tilec.jit\ndef twice(x):\n    return x * 2")
    assert "loc(callsite(" in text and re.search(r'>":6:12 to :17', text)
    unknown = re.search(r"(#loc\d*) = loc\(unknown\)", text)
    assert not unknown or not re.search(rf"^\s*(%\S+ = |\").* loc\({unknown[1]}\)$", text, re.M)
