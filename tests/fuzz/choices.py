"""The generator's only source of chance. It is recorded, so that the shrinker can edit it and play it back."""

import random


class Choices:
    """Each choice is a whole number, and 0 is always the simplest. A recording that runs out goes on with zeros."""

    def __init__(self, seed=None, recording=None):
        self._random = random.Random(seed)
        self._recording = recording
        self.made = []
        self.spans = []
        """The stretches of `made` that can be cut out whole."""

    def _choose(self, count, fresh):
        if self._recording is not None:
            position = len(self.made)
            fresh = min(self._recording[position], count - 1) if position < len(self._recording) else 0
        self.made.append(fresh)
        return fresh

    def integer(self, low, high):
        return low + self._choose(high - low + 1, self._random.randrange(high - low + 1))

    def chance(self, probability):
        return bool(self._choose(2, int(self._random.random() < probability)))

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def weighted(self, weights):
        """One of the dictionary's keys."""
        (index,) = self._random.choices(range(len(weights)), list(weights.values()))
        return list(weights)[self._choose(len(weights), index)]

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in items]

    def repeat(self, low, high):
        """Yields from `low` to `high` times; in playback, maybe fewer."""
        wanted = self._random.randint(low, high)
        for turn in range(high):
            start = len(self.made)
            if not self._choose(2, int(turn < wanted)):
                return
            yield
            self.spans.append((start, len(self.made)))
