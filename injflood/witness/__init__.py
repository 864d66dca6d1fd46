"""Evidence from outside the reply."""

from injflood.witness.counter import Counter
from injflood.witness.counter_sources import Reading
from injflood.witness.meter import Meter

__all__ = ["Counter", "Meter", "Reading"]
