"""Damages a text a token at a time, for the tests that fuzz parsers."""

import random
import re

_ODD_TOKENS = [*"()[]{}<>,:=*'\"\\-.#!%\n\r", "\x1b[2J", "\ufeff", "\udcff", "٣", "0", "-1", "9" * 30, "(" * 300]


def mutations(texts, count):
    choose = random.Random(0)
    for _ in range(count):
        tokens = re.findall(r"\w+|\s+|.", choose.choice(texts))
        for _ in range(choose.choice([1, 1, 2])):
            position = choose.randrange(len(tokens))
            new = choose.choice(choose.choice([_ODD_TOKENS, tokens]))
            tokens[position] = choose.choice(["", new, new + tokens[position]])
        yield "".join(tokens)
