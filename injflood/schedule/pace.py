"""When each request of a step is due: pure functions of its index, in seconds from the step's start."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice

from injflood.plan.model import Shape

_BURST_EVERY = 1.0


@dataclass(frozen=True)
class Pace:
    """An open loop: a request is due on time, whatever became of the last. `over = 0` is all together."""

    over: float
    shape: Shape = "steady"
    seed: int = 0

    def offsets(self, count: int, first: int = 0, stride: int = 1) -> Iterator[float]:
        """The offsets of requests `first`, `first + stride` and so on, which never decrease."""
        indexes = range(first, count, stride)
        gap = self.over / max(count, 1)
        if self.shape == "ramp":
            return (self.over * math.sqrt(index / count) for index in indexes)
        if self.shape == "bursts":
            return (index * gap // _BURST_EVERY * _BURST_EVERY for index in indexes)
        if self.shape == "poisson":
            draw = random.Random(self.seed).expovariate
            return islice(accumulate(draw(1.0) * gap for _ in range(count)), first, None, stride)
        return map(gap.__mul__, indexes)


TOGETHER = Pace(0.0)
