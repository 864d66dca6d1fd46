"""Does a history of admissions and rejections fit a declared limit? See docs/limiters.md."""

from .judge import admissions, check, memory, unexplained
from .model import ADMITTED, MAYBE, REJECTED, Op, Policy, Violation, capacity

__all__ = [
    "ADMITTED",
    "MAYBE",
    "REJECTED",
    "Op",
    "Policy",
    "Violation",
    "admissions",
    "capacity",
    "check",
    "memory",
    "unexplained",
]
