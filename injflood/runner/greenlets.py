"""Do several things at once, and get their errors as ordinary exceptions."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import gevent

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The first error ends the rest of the work and is raised here. So does killing the caller."""
    if len(items) == 1:
        return [work(items[0])]
    errors: list[Exception] = []

    def caught(item: Item) -> Result | None:
        try:
            return work(item)
        except Exception as error:  # gevent would print it
            errors.append(error)
            return None

    greenlets = [gevent.spawn(caught, item) for item in items]
    try:
        with gevent.iwait(greenlets) as ending:
            for _ in ending:
                if errors:
                    raise errors[0]
        return [greenlet.value for greenlet in greenlets]  # type: ignore[misc]
    finally:
        gevent.killall(greenlets)
