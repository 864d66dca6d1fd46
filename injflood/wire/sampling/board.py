"""Decide when a trigger may run, and whose each call is. A call that could be two visits' is nobody's."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import orjson
from gevent.event import Event
from gevent.pool import Group

from injflood.history import ERROR, UNKNOWN
from injflood.wire.channel import Context
from injflood.wire.messages import LEGACY
from injflood.wire.replies import Classifier
from injflood.wire.sampling.callers import Call, Caller, Json
from injflood.wire.sampling.habits import Habits
from injflood.wire.sampling.held import HeldCall
from injflood.wire.sampling.link import Link
from injflood.wire.sampling.listener import Listener
from injflood.wire.sampling.sender import Request, fault
from injflood.wire.sampling.trigger import Trigger
from injflood.wire.sampling.visit import TICKET_PREFIX, Visit

_TICKET = re.compile(TICKET_PREFIX.encode() + rb"[0-9a-f]{16}")
_ANSWERED_TICKET = re.compile(rb'(?:"requestState"\s*:|"inputResponses"\s*:\s*\{)\s*"(%b)"' % _TICKET.pattern)
_DIGITS = re.compile("[0-9]{1,18}")
_REPLY_ID = re.compile(  # first or last in the message, where it cannot be a nested object's
    rb'^\s*\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"id"\s*:\s*([0-9]{1,18})\s*,'
    rb'|"jsonrpc"\s*:\s*"2\.0"\s*,\s*"id"\s*:\s*([0-9]{1,18})\s*\}\s*$'
)
_MAX_STARTING = {"request": 16, "command": 4}
_MAX_COMMANDS = 64
_WATCH_SECONDS = 0.1


class Board:
    def __init__(self, context: Context) -> None:
        target = context.target
        self.habits = Habits()
        self.visits: dict[str, Visit] = {}
        """By ticket."""
        self.classifier = Classifier(context.plan.refusal, context.scrub)
        self._target = target
        self._queue: deque[tuple[Link, float]] = deque()
        self._starting: dict[Visit, None] = {}
        self._held: dict[Call, HeldCall] = {}
        self._greenlets = Group()
        self._wake = Event()
        self._pauses = 0
        self._last_call = self._made_room = 0.0
        self.listener = Listener(target, context.worker, self)
        try:
            self.trigger = Trigger(context, self.listener.authority)
        except BaseException:
            self.listener.stop()
            raise
        self.patience = min(target.timeout, self.trigger.action.timeout)
        commands = bool(self.trigger.action.command)
        self._max_starting = _MAX_STARTING["command" if commands else "request"]
        self._max_open = min(target.max_connections, _MAX_COMMANDS) if commands else target.max_connections
        self._greenlets.spawn(self._dispatch)

    def link(self, identity: str, replica: int) -> Link:
        return Link(identity, replica, self.habits, self._enqueue)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No trigger starts meanwhile."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._wake.set()

    def close(self) -> None:
        self._greenlets.kill()
        self.trigger.close()
        self.listener.stop()

    # When a trigger may run.

    def _enqueue(self, link: Link) -> None:
        self._queue.append((link, monotonic()))
        self._wake.set()

    def _dispatch(self) -> None:
        while True:
            self._wake.wait(_WATCH_SECONDS if self._queue or self._starting else None)
            self._wake.clear()
            self._unblock_host()
            while self._queue:
                link, since = self._queue[0]
                if not link.needs_call:
                    self._queue.popleft()
                    link.try_again()
                elif monotonic() - max(since, self._last_call) > self.patience + 2 * self._target.timeout:
                    self._queue.popleft()
                    link.missed("queue-timeout", "the host has stopped calling, and earlier triggers still wait")
                elif self._may_start(link):
                    self._queue.popleft()
                    visit = Visit(link, self.habits, self.trigger, self._target.timeout, self.patience)
                    self.visits[visit.ticket], self._starting[visit] = visit, None
                    self._greenlets.spawn(self._run, visit)
                else:
                    break

    def _may_start(self, link: Link) -> bool:
        habits = self.habits
        if self._pauses or len(self._starting) >= (1 if habits.blind else self._max_starting):
            return False
        if len(self.visits) >= (1 if habits.takes_turns else self._max_open):
            if self._held and all(held.usable for held in self._held.values()):
                min(self._held.values(), key=lambda held: held.last_used).release()
            return False
        if not (habits.passes_ticket or habits.blind):
            return not any(visit.link is link for visit in self._starting)
        # A trigger that is not stuck in a held call might call again.
        return not habits.blind or all(v.link is link or (v.held and v.held.usable) for v in self.visits.values())

    def _unblock_host(self) -> None:
        """A host that handles one trigger at a time will not call for this identity while we hold another's call."""
        oldest = next(iter(self._starting), None)
        stalled = oldest and monotonic() - max(oldest.started, self._last_call) > self.patience / 3
        if oldest and stalled and oldest.started > self._made_room and self._held and not self.habits.takes_turns:
            self._made_room = monotonic()
            for held in self._held.values():
                held.release()

    def _run(self, visit: Visit) -> None:
        try:
            visit.run()
        finally:
            del self.visits[visit.ticket]
            self._starting.pop(visit, None)
            if visit.call:
                self._held.pop(visit.call, None)
            self._wake.set()

    # The desk of our server.

    def called(self, call: Call, arguments: Any) -> None:
        ticket = _TICKET.search(orjson.dumps(arguments))
        visit = self._owner(call, ticket[0].decode() if ticket else None)
        if visit is None:
            call.finish("injflood has nothing to ask.")
            return
        link, habits = visit.link, self.habits
        if any(other.caller is call.caller and other.served != (link.identity, link.replica) for other in self._held):
            visit.turned_away = habits.shares_session = True
            call.finish("injflood has nothing to ask.")
            return
        self._last_call = monotonic()
        habits.one_call_at_a_time |= call.era == LEGACY and self._last_call - self._made_room < 1
        call.served = (link.identity, link.replica)
        habits.learn(call, call.served, bool(ticket), call.caller.address == link.address)
        del self._starting[visit]
        visit.receive(call)
        if visit.held:
            self._held[call] = visit.held
            if habits.takes_turns and self._starting:
                visit.held.release()
        self._wake.set()

    def _owner(self, call: Call, ticket: str | None) -> Visit | None:
        address, habits = call.caller.address, self.habits
        if ticket:
            visits = [self.visits[ticket]] if ticket in self.visits else []
        elif habits.passes_ticket or (habits.uses_address and not address):
            self.noticed("it called without the ticket or the address that it had used before")
            return None
        else:
            visits = [visit for visit in self._starting if not address or visit.link.address == address]
        return visits[0] if len(visits) == 1 and visits[0].expects_call else None

    def retried(self, call: Call, state: Any, responses: Any) -> None:
        responses = responses if isinstance(responses, dict) else {}
        visit = self.visits.get(state if isinstance(state, str) else next(iter(responses), ""))
        if visit and visit.request:
            visit.saw_retry()
            visit.link.callers.add(call.caller)
            response = responses.get(visit.ticket)
            refused = isinstance(response, dict) and response.get("error") is not None
            reply = {"jsonrpc": "2.0", "id": visit.request.id} | (response if refused else {"result": response})
            visit.request.end(self.classifier.message(reply), reply)
        call.finish("injflood has no more to ask.")

    def replied(self, caller: Caller, message: Json) -> None:
        id = message.get("id")
        if type(id) is int and (request := self._open_request(caller, id)):
            request.end(self.classifier.message(message), message)
        elif isinstance(id, str) and _DIGITS.fullmatch(id) and (request := self._open_request(caller, int(id))):
            request.end(fault(ERROR, "malformed", "the reply has the request's id as a string"))

    def too_large(self, caller: Caller, start: bytes) -> None:
        culprit = self._named_in(caller, start)
        if not (culprit or _REPLY_ID.search(start)):
            # A guess will do, since an unknown outcome claims nothing.
            requests = [request for held in self._held_by(caller) for request in held.requests.values()]
            culprit = requests[0] if len(requests) == 1 else None
        if culprit:
            culprit.end(fault(UNKNOWN, "too-large", f"the reply is over {self._target.max_reply_bytes} bytes"))

    def malformed(self, caller: Caller, body: bytes) -> None:
        if culprit := self._named_in(caller, body):
            culprit.end(fault(ERROR, "malformed", "the reply is not a JSON-RPC message"))

    def noticed(self, sign: str) -> None:
        for visit in self._starting:
            visit.link.sign = self.classifier.detail(sign)

    def forgot(self) -> None:
        self.habits.may_stumble |= not self.habits.uses_address

    def _held_by(self, caller: Caller) -> list[HeldCall]:
        return [self._held[call] for call in caller.calls if call in self._held]

    def _open_request(self, caller: Caller, id: int) -> Request | None:
        return next((held.requests[id] for held in self._held_by(caller) if id in held.requests), None)

    def _named_in(self, caller: Caller, body: bytes) -> Request | None:
        """The request that a reply names, by its id or its ticket, though it cannot be parsed."""
        if ticket := _ANSWERED_TICKET.search(body):
            visit = self.visits.get(ticket[1].decode())
            return visit.request if visit else None
        id = None if b'"method"' in body else _REPLY_ID.search(body)  # the host numbers its own requests too
        return self._open_request(caller, int(id[1] or id[2])) if id else None
