"""The sampling channel: we are the MCP server that the host has connected to.

    channel -> link -> board -> visit -> trigger -> (host) -> listener -> protocol -> board

A link is one identity at one replica. A visit is one run of the trigger, with the tool call that it causes.
"""

from injflood.wire.sampling.channel import SamplingChannel
from injflood.wire.sampling.trigger import needs_one_worker

__all__ = ["SamplingChannel", "needs_one_worker"]
