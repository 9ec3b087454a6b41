"""PTX without what does not run: line information, comments, and the names of kernels, registers and labels."""

import collections
import difflib
import re
from collections.abc import Iterator

_UNUSED = re.compile(
    r"//.*|^\s*\.(?:loc|file)\s.*|^\s*\.section\s+\.debug\w+\s*\{[^}]*\}|^\s*\.reg\s+\S+\s+%\w+<\d+>;", re.MULTILINE
)
_REGISTER_CLASS = re.compile(r"\.reg\s+\S+\s+(%\w+)<\d+>")
_DECLARED = re.compile(
    r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{"
    r"|^(?:\.\w+ )?\.(?:global|const|shared) .*?([\w$]+)(?:\[| =|;)",
    re.MULTILINE,
)
_PARAMETER = re.compile(r"[\w$]+_param_\d+")
_LABEL = re.compile(r"^(\$[\w$]+):", re.MULTILINE)
# No part of an instruction's name is one, since a kernel may be called `add` too.
_WORD = re.compile(r"(?<![.:\w])[%$A-Za-z_][\w$]*+(?!\.)")
_NUMBERED = re.compile(r"(%[a-z]+|\$L)\d+")


def normalized(text: str) -> list[str]:
    """Names are numbered as they first appear, so two texts give the same lines only if a renaming maps them."""
    classes = set(_REGISTER_CLASS.findall(text))
    text = _UNUSED.sub("", text)
    uses = collections.Counter(re.findall(r"\$[\w$]+", text))
    text = _LABEL.sub(lambda label: label[0] if uses[label[1]] > 1 else "", text)
    kinds = dict.fromkeys(_LABEL.findall(text), "$L") | dict.fromkeys(_PARAMETER.findall(text), "parameter")
    kinds |= {function or variable: "symbol" for function, variable in _DECLARED.findall(text)}
    names: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()

    def rename(match: re.Match[str]) -> str:
        word = match[0]
        if word not in names:
            kind = kinds.get(word) or (prefix if (prefix := word.rstrip("0123456789")) in classes else None)
            names[word] = f"{kind}{counts[kind]}" if kind else word
            counts[kind] += 1
        return names[word]

    return [" ".join(line.split()) for line in _WORD.sub(rename, text).splitlines() if line.strip()]


def diff(before: str, after: str, context: int = 3) -> Iterator[str]:
    """One new register renumbers all later ones, so lines are matched without their numbers, if that shows anything."""
    old, new = normalized(before), normalized(after)
    bare = [[_NUMBERED.sub(r"\1", line) for line in lines] for lines in (old, new)]
    matcher = difflib.SequenceMatcher(None, *(bare if bare[0] != bare[1] else (old, new)), autojunk=len(old) > 5000)
    for group in matcher.get_grouped_opcodes(context):
        yield f"@@ -{group[0][1] + 1} +{group[0][3] + 1} @@"
        for change, old_start, old_end, new_start, new_end in group:
            if change != "equal":
                yield from (f"-{line}" for line in old[old_start:old_end])
            yield from (f"{' ' if change == 'equal' else '+'}{line}" for line in new[new_start:new_end])
