"""Evidence from outside the reply."""

from injflood.witness.meter import Meter

__all__ = ["Meter"]
