"""`python -m benchmarks.replay` compares two commits, and `python -m benchmarks.replay record` records a program."""

import sys

from benchmarks.replay.launches import ReplayError


def main(words: list[str]) -> int:
    try:
        if words[:1] == ["record"]:
            from benchmarks.replay import record

            return record.main(words[1:])
        from benchmarks.replay import compare

        return compare.main(words)
    except (ReplayError, OSError) as error:
        print(f"replay: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
