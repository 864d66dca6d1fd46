"""A loopback server on raw sockets, whose replies a test writes byte by byte."""

import json
import socketserver
import threading
from contextlib import suppress
from dataclasses import dataclass

CLOSE = object()


@dataclass
class Request:
    line: str
    headers: dict
    body: bytes
    port: int

    @property
    def message(self):
        return json.loads(self.body) if self.body.startswith(b"{") else {}

    @property
    def method(self):
        return self.message.get("method") or self.line.split()[0]


def http(body=b"", status=200, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{lines}\r\n".encode() + body


def result(request, value):
    return {"jsonrpc": "2.0", "id": request.message["id"], "result": value}


def error(request, code, text="no"):
    return {"jsonrpc": "2.0", "id": request.message.get("id"), "error": {"code": code, "message": text}}


def answer_bytes(request, text="ok"):
    return json.dumps(result(request, {"content": [{"type": "text", "text": text}]})).encode()


def answer(request):
    return http(answer_bytes(request))


def legacy(request):
    """A sound server that knows only the older era."""
    if request.method == "initialize":
        greeting = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "old", "version": "1"}}
        return http(result(request, greeting), Mcp_Session_Id=f"session-{request.message['id']}")
    if "mcp-session-id" not in request.headers:
        return http(error(request, -32600), 400)
    if request.method == "tools/list":
        return http(result(request, {"tools": [{"name": "summarise"}]}))
    return answer(request) if request.method == "tools/call" else http(status=202)


class Scripted(socketserver.ThreadingTCPServer):
    """`script(request)` gives bytes, or an iterable of bytes in which CLOSE ends the connection."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.requests = []
        self.hung_up = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_address[1]}/mcp"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.hung_up.set()


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            while (line := self.rfile.readline().decode("latin-1").strip()).endswith("HTTP/1.1"):
                pairs = [each.decode().partition(":") for each in iter(lambda: self.rfile.readline().strip(), b"")]
                headers = {name.lower(): value.strip() for name, _, value in pairs}
                body = self.rfile.read(int(headers.get("content-length", 0)))
                self.server.requests.append(request := Request(line, headers, body, self.client_address[1]))
                reply = self.server.script(request)
                for part in [reply] if isinstance(reply, bytes) else reply:
                    if part is CLOSE:
                        return
                    self.wfile.write(part)
