"""The transports of our MCP server: Streamable HTTP at any path, and the pipe of a stdio relay."""

import re
import secrets
from collections.abc import Generator, Iterable
from contextlib import suppress
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import gevent
import orjson

from injflood.errors import TargetError
from injflood.net.server import Connection, Request, Response, Server
from injflood.plan import Target, is_loopback, resolve
from injflood.wire.messages import METHOD_NOT_FOUND, MODERN, is_request
from injflood.wire.replies import parse
from injflood.wire.sampling import relay
from injflood.wire.sampling.callers import Call, Caller, Json, Outbox
from injflood.wire.sampling.protocol import INVALID_REQUEST, Desk, Responder, era_of, error

_ADDRESS = re.compile(r"link-[0-9a-f]{12}")
_JSON = "application/json"
_PARSE_ERROR = -32700
_HEARTBEAT_SECONDS = 15
_READ_BYTES = 64 * 1024
_SMALLEST_LIMIT = 4096  # the host's own requests must fit, however small its replies have to be
_MAX_CALLERS = 20_000


def new_address() -> str:
    return f"link-{secrets.token_hex(6)}"


class Listener:
    def __init__(self, target: Target, worker: int, desk: Desk) -> None:
        host, port = target.listen
        if port + worker > 65535:
            raise TargetError(f"target.listen leaves no port for worker {worker}. Give a lower port, or 0.")
        self._advertise = resolve(target.advertise)
        self._limit = max(target.max_reply_bytes, _SMALLEST_LIMIT)
        self._desk = desk
        self._responder = Responder(desk, target.era)
        self._callers: dict[str, Caller] = {}
        """By session id; by address for 2026-07-28 over HTTP; under a random key for a pipe."""
        self._last_user: WeakKeyDictionary[Connection, Caller] = WeakKeyDictionary()
        self._server = Server(
            (host, port and port + worker),
            self._serve,
            key="target.listen",
            max_body=self._limit,
            on_too_large=self._too_large,
        )
        self._server.start()

    @property
    def authority(self) -> str:
        return self._server.authority(self._advertise)

    def stop(self) -> None:
        self._server.stop()

    def callers_at(self, address: str) -> list[Caller]:
        return [caller for caller in self._callers.values() if caller.address == address]

    def drop(self, callers: Iterable[Caller]) -> None:
        """Forget their sessions and close their connections."""
        for caller in callers:
            caller.evicted = not caller.dropped
            self._forget(caller)
            for connection in list(caller.connections):
                if self._last_user.get(connection) is caller:  # a host may pool them across sessions
                    connection.hang_up()
        self._callers = {key: caller for key, caller in self._callers.items() if not caller.dropped}

    def _forget(self, caller: Caller) -> None:
        caller.dropped = True
        self._callers.pop(caller.session, None)
        for call in caller.calls:
            call.end(cut_off=True)

    def _remember(self, key: str, caller: Caller) -> Caller:
        if len(self._callers) >= _MAX_CALLERS:
            self.drop([each for each in self._callers.values() if not each.calls][: _MAX_CALLERS // 10])
        self._callers[key] = caller
        return caller

    def _serve(self, request: Request) -> Response | None:
        if "origin" in request.headers and not self._trusts(request.headers["origin"]):
            return _refusal(403, "This origin may not use the server.")
        if request.method == "POST" and request.path.startswith(relay.PATH):
            self._pipe(request.connection, Caller(_address_in(request)))
            return None
        if request.method not in ("POST", "DELETE"):
            return Response(405, headers={"Allow": "POST, DELETE"})
        body = parse(request.body) if request.method == "POST" else []
        messages = body if isinstance(body, list) else [body]
        if not all(isinstance(message, dict) for message in messages):
            if sender := self._sender_of(request):
                self._desk.malformed(sender, request.body)
            return _refusal(400, "The body is not a JSON-RPC message.", _PARSE_ERROR)
        caller = self._caller_of(request, body if isinstance(body, dict) else {})
        if isinstance(caller, Response):
            return caller
        caller.connections.add(request.connection)
        self._last_user[request.connection] = caller
        if request.method == "DELETE":
            self._forget(caller)
            return Response(200)
        if not any(map(is_request, messages)):
            for message in messages:
                self._responder.take(caller, message)
            return Response(202)
        if not isinstance(body, dict):
            return _refusal(400, "Send one request at a time.")
        return self._answer(request.connection, caller, body)

    def _trusts(self, origin: str) -> bool:
        try:
            host = urlsplit(origin).hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host == urlsplit(f"//{self.authority}").hostname

    def _caller_of(self, request: Request, message: Json) -> Caller | Response:
        address, session = _address_in(request), request.headers.get("mcp-session-id")
        if message.get("method") == "initialize":
            return Caller(address)
        if era_of(message) == MODERN or (not session and request.headers.get("mcp-protocol-version") == MODERN):
            return self._callers.get(address) or self._remember(address, Caller(address))
        if not session:
            self._desk.noticed("it sent a request with neither a session nor the _meta of 2026-07-28")
            return _refusal(400, "Send initialize first, and then its Mcp-Session-Id.")
        caller = self._callers.get(session)
        if caller is None or caller.session != session:
            self._desk.forgot()
            return _refusal(404, "This session has ended. Start a new one.")
        return caller

    def _answer(self, connection: Connection, caller: Caller, message: Json) -> Response:
        outbox = Outbox(connection, single_reply=True)
        outcome = self._responder.answer(caller, message, outbox)
        status, headers = 200, {}
        if isinstance(outcome, Call):
            if outcome.era != MODERN and not outbox.closed:
                return Response(200, _stream(outcome), "text/event-stream", {"Cache-Control": "no-cache"})
        elif "error" in outcome and era_of(message) == MODERN:
            status = 404 if outcome["error"]["code"] == METHOD_NOT_FOUND else 400
        elif message["method"] == "initialize" and caller.session:
            headers = {"Mcp-Session-Id": self._remember(caller.session, caller).session}
        return Response(status, b"".join(outbox.take()), _JSON, headers)

    def _sender_of(self, request: Request) -> Caller | None:
        """For a body that cannot be read."""
        return self._callers.get(request.headers.get("mcp-session-id") or _address_in(request))

    def _too_large(self, request: Request) -> None:
        if caller := self._sender_of(request):
            self._desk.too_large(caller, request.body)

    def _pipe(self, connection: Connection, caller: Caller) -> None:
        key, outbox = secrets.token_hex(16), Outbox(connection, single_reply=False)
        self._remember(key, caller).connections.add(connection)
        self._last_user[connection] = caller
        writer = gevent.spawn(_write_lines, outbox)
        try:
            with suppress(OSError):
                connection.socket.sendall(relay.WELCOME)
                for line in self._lines(connection, caller):
                    self._take_line(caller, line, outbox)
        finally:
            self._callers.pop(key, None)
            self._forget(caller)
            outbox.close()
            writer.kill()

    def _lines(self, connection: Connection, caller: Caller) -> Generator[bytes, None, None]:
        line, skipping = bytearray(), False
        while data := connection.socket.recv(_READ_BYTES):
            *ends, rest = data.split(b"\n")
            for piece, ends_line in [*((end, True) for end in ends), (rest, False)]:
                if not skipping:
                    line += piece
                    if skipping := len(line) > self._limit:
                        self._desk.too_large(caller, bytes(line))
                    elif ends_line and line.strip():
                        yield bytes(line)
                if ends_line:
                    line, skipping = bytearray(), False
            gevent.sleep(0)  # an endless line must not starve the timers

    def _take_line(self, caller: Caller, line: bytes, outbox: Outbox) -> None:
        if not isinstance(message := parse(line), dict):
            self._desk.malformed(caller, line)
            outbox.reply(None, error(_PARSE_ERROR, "The line is not a JSON-RPC message."))
        elif is_request(message):
            self._responder.answer(caller, message, outbox)
        else:
            self._responder.take(caller, message)


def _address_in(request: Request) -> str:
    found = _ADDRESS.search(request.path)
    return found[0] if found else ""


def _refusal(status: int, message: str, code: int = INVALID_REQUEST) -> Response:
    return Response(status, orjson.dumps({"jsonrpc": "2.0", "id": None} | error(code, message)), _JSON)


def _stream(call: Call) -> Generator[bytes, None, None]:
    outbox = call.outbox
    outbox.connection.on_hangup(outbox.close)
    try:
        yield b""
        while (messages := outbox.take(_HEARTBEAT_SECONDS)) or not outbox.closed:
            yield b"".join(b"event: message\ndata: %b\n\n" % message for message in messages) or b": held\n\n"
    finally:
        outbox.close()
        if not call.ended:
            call.end(cut_off=True)


def _write_lines(outbox: Outbox) -> None:
    with suppress(OSError):
        while messages := outbox.take():
            outbox.connection.socket.sendall(b"\n".join(messages) + b"\n")
