"""Turn a plan and a seed into experiments: who sends what, when. Pure."""

from injflood.schedule.build import build_schedule
from injflood.schedule.pace import Pace
from injflood.schedule.steps import Experiment, Hook, ObeyHint, Reconnect, Schedule, Send, Step, Wait

__all__ = ["Experiment", "Hook", "ObeyHint", "Pace", "Reconnect", "Schedule", "Send", "Step", "Wait", "build_schedule"]
