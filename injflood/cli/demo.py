"""`injflood demo`: serve the reference target."""

from injflood.demo import main

__all__ = ["main"]
