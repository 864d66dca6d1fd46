"""(plan, history) -> findings. Pure: no clock, socket or file."""

from injflood.checks.findings import Counts, Evidence, Finding, Report, Verdict
from injflood.checks.judge import Check, judge
from injflood.checks.view import View

__all__ = ["Check", "Counts", "Evidence", "Finding", "Report", "Verdict", "View", "judge"]
