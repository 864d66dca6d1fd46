"""The search behind `injflood probe`. It knows a target only as a Link, so it also runs on simulated time."""

from injflood.onboarding.search.found import Found
from injflood.onboarding.search.link import Link, Reply, StopError
from injflood.onboarding.search.stages import search

__all__ = ["Found", "Link", "Reply", "StopError", "search"]
