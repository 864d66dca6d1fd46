"""The sampling channel's face to the runner."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from time import monotonic
from weakref import WeakSet

import gevent
from gevent.pool import Group

from injflood.errors import TargetError
from injflood.plan import safe_url
from injflood.wire.channel import Batch, Context, Emit, Peer
from injflood.wire.messages import LEGACY, MODERN
from injflood.wire.preflight import FIXES
from injflood.wire.sampling.board import Board
from injflood.wire.sampling.link import Link
from injflood.wire.sampling.protocol import TOOL_NAME
from injflood.wire.sampling.sender import Request, SamplingSender
from injflood.wire.sampling.trigger import needs_one_worker, reaches_replicas

_PREFLIGHT_SECONDS = 15.0
_GOODBYE_SECONDS = 2.0
_POLL_SECONDS = 0.005
_MAX_WARMED = 64


class SamplingChannel:
    """It starts to listen when first used, and that raises TargetError if the port is taken."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._links: dict[tuple[str, int], Link] = {}
        self._senders: WeakSet[SamplingSender] = WeakSet()
        self._own_links: set[Link] = set()
        self._closing = Group()
        self._listening = False

    @cached_property
    def _board(self) -> Board:
        board = Board(self.context)
        self._listening = True
        return board

    def preflight(self, identity: str) -> Peer:
        target, board = self.context.target, self._board
        if target.replicas and not reaches_replicas(target):
            raise TargetError("target.trigger would go to the same place for every replica. Put {url} in it.")
        usual, board.patience = board.patience, min(board.patience, _PREFLIGHT_SECONDS)
        try:
            for replica in range(len(target.urls)):
                self._try_trigger(board.link(identity, replica))
        finally:
            board.patience = usual
        return Peer(board.habits.era or LEGACY, board.classifier.detail(board.habits.name))

    def adopt(self, peer: Peer) -> None:
        self._board.habits.era = MODERN if peer.era == MODERN else LEGACY

    def sender(self, batch: Batch, emit: Emit) -> SamplingSender:
        habits = self._board.habits
        few = len(batch.identities) * len(batch.replicas) <= _MAX_WARMED
        # Until the first call has shown its habits, a host that was given an address is trusted to use it.
        turns = habits.takes_turns and (habits.uses_address is not None or needs_one_worker(self.context.target))
        if habits.era == LEGACY and few and not (batch.own_links or turns):
            links = [self._link(identity, replica) for identity in batch.identities for replica in batch.replicas]
            for warmed in [link.warm() for link in links]:
                warmed.wait()
        sender = SamplingSender(self.context, batch, emit, self._route_alone if batch.own_links else self._route)
        self._senders.add(sender)
        return sender

    def reconnect(self, identities: Iterable[str]) -> None:
        chosen = set(identities)
        self._end([self._links.pop(key) for key in list(self._links) if key[0] in chosen])

    def close(self) -> None:
        if not self._listening:
            return
        self._listening = False
        for sender in list(self._senders):
            sender.abandon()
        for link in [*self._links.values(), *self._own_links]:
            link.retire()
        board = self._board
        _wait_until(lambda: all(visit.expects_call for visit in board.visits.values()), _GOODBYE_SECONDS)
        self._closing.kill()
        board.close()

    def _link(self, identity: str, replica: int) -> Link:
        if (identity, replica) not in self._links:
            self._links[identity, replica] = self._board.link(identity, replica)
        return self._links[identity, replica]

    def _route(self, request: Request) -> None:
        self._link(request.identity, request.replica).send(request)

    def _route_alone(self, request: Request) -> None:
        link = self._board.link(request.identity, request.replica)
        self._own_links.add(link)
        request.on_end.append(lambda: self._closing.spawn(self._end, [link]))
        link.send(request)

    def _end(self, links: list[Link]) -> None:
        """End their calls, then their sessions and connections."""
        if not links:
            return
        board = self._board
        with ExitStack() as stack:
            shared = not board.habits.uses_address
            if shared:
                stack.enter_context(board.paused())
            self._let_go(links)
            callers = {caller for link in links for caller in [*link.callers, *board.listener.callers_at(link.address)]}
            if shared:
                # Other identities may be on the same session or connections, and must not be cut off.
                def quiet() -> bool:
                    busy = [v for v in board.visits.values() if not v.held or v.held.call.caller in callers]
                    for held in filter(None, (visit.held for visit in busy)):
                        held.release()
                    return not busy

                _wait_until(quiet, self.context.target.timeout)
                board.habits.may_stumble |= any(not caller.dropped for caller in callers)
            board.listener.drop(callers)
        for link in links:
            board.trigger.disconnect(link.address)
            self._own_links.discard(link)

    def _let_go(self, links: list[Link]) -> None:
        for link in links:
            link.retire()
        visits = self._board.visits
        ending = [ticket for ticket, visit in visits.items() if visit.link in links and visit.call]
        _wait_until(lambda: not any(ticket in visits for ticket in ending), _GOODBYE_SECONDS)

    def _try_trigger(self, link: Link) -> None:
        board = self._board
        link.warm().wait()
        self._let_go([link])
        if board.habits.uses_address:  # a host with one session may never start another
            self._end([link])
        board.trigger.disconnect(link.address)
        if link.failure or (link.result and link.result.problem):
            raise TargetError(self._explain(link))

    def _explain(self, link: Link) -> str:
        target, board = self.context.target, self._board
        code, detail = (link.failure[1], link.failure[5]) if link.failure else ("", "")
        planned = target.trigger.url if target.trigger else None
        command = board.trigger.action.command
        where = self.context.scrub(command[0]) if command else safe_url(planned or target.urls[link.replica])
        start = f"target.trigger ({where})"
        if code == "no-sampling":
            return f"The host behind {start} did not declare the sampling capability. Turn sampling on for our server."
        ours = f"http://{board.listener.authority}/mcp"
        if code == "no-call":
            given = "the host's address for it" if needs_one_worker(target) else "target.listen and target.advertise"
            return (
                f"{start} did not make the host call {TOOL_NAME}: {detail}. "
                f"Our server is at {ours}. Check the trigger, and {given}."
            )
        problem = detail or (link.result.problem if link.result else "")
        if link.result and link.result.status in (401, 403):
            return f"{start} refused identity {link.identity!r}: {problem}. Check its headers in [[identity]]."
        if problem.startswith(("unreachable", "connect-timeout")):
            return f"{start} cannot be reached ({problem}). Start the host, or correct the trigger."
        if problem.startswith("tls") or (link.result and link.result.status == 400 and "certificate" in problem):
            return f"{start} failed the TLS handshake ({problem}). {FIXES['tls']}"
        if problem.startswith("set-up: "):
            return problem.removeprefix("set-up: ")
        seen = f" Of the host we saw that {link.sign}." if link.sign and link.failure else ""
        return f"{start} failed with no sampling request sent: {problem}.{seen} Our server is at {ours}."


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        gevent.sleep(_POLL_SECONDS)
