"""Whatever a target sends, a call has one record that says what happened."""

import gzip
import itertools
import time
import tracemalloc

import pytest

from tests.wire.rig import ends
from tests.wire.scripted import CLOSE, answer, answer_bytes, http

MODERN = "2026-07-28"
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n"
STREAM = CHUNKED + b"Content-Type: text/event-stream\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
ANSWER = ("answered", "")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def endless(start, part):
    return lambda request: itertools.chain([start], itertools.repeat(part))


def dripping(request):
    yield OK + b"Content-Length: 9999\r\n\r\n"
    while True:
        time.sleep(0.02)
        yield b" "


def event(request):
    return chunk(b"data: %b\n\n" % answer_bytes(request))


REPLIES = {
    "byte by byte": (lambda r: [bytes([byte]) for byte in answer(r)], ANSWER),
    "ended by a close": (lambda r: [OK + b"\r\n" + answer_bytes(r), CLOSE], ANSWER),
    "after 100 Continue": (lambda r: b"HTTP/1.1 100 Continue\r\n\r\n" + answer(r), ANSWER),
    "gzip": (lambda r: http(gzip.compress(answer_bytes(r)), Content_Encoding="gzip"), ANSWER),
    "with a BOM": (lambda r: http(b"\xef\xbb\xbf" + answer_bytes(r)), ANSWER),
    "then rubbish": (lambda r: answer(r) + b"rubbish", ANSWER),
    "then a second reply": (lambda r: answer(r) + http(status=429), ANSWER),
    "a stream that stays open": (lambda r: STREAM + event(r), ANSWER),
    "a stream cut after the answer": (lambda r: [STREAM + event(r), CLOSE], ANSWER),
    "after other events": (lambda r: STREAM + chunk(b'data: {"id":0}\n\n: hi\n\n') + event(r) + LAST_CHUNK, ANSWER),
    "nothing": (lambda r: [CLOSE], ("unknown", "lost")),
    "half a head": (lambda r: [OK, CLOSE], ("unknown", "cut-off")),
    "half a body": (lambda r: [answer(r)[:-3], CLOSE], ("unknown", "cut-off")),
    "half a gzip": (
        lambda r: http(gzip.compress(answer_bytes(r))[:-9], Content_Encoding="gzip"),
        ("unknown", "cut-off"),
    ),
    "an empty stream": (lambda r: STREAM + LAST_CHUNK, ("unknown", "cut-off")),
    "not HTTP": (lambda r: b"SSH-2.0-OpenSSH\r\n", ("unknown", "malformed")),
    "a bad chunk": (lambda r: CHUNKED + b"\r\nzz\r\n", ("unknown", "malformed")),
    "an unoffered encoding": (lambda r: http(b"x", Content_Encoding="br"), ("unknown", "malformed")),
    "an endless body": (endless(OK + b"\r\n", b"x" * 4096), ("unknown", "too-large")),
    "an endless header": (endless(OK + b"X: ", b"x" * 4096), ("unknown", "too-large")),
    "endless 100s": (endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 99), ("unknown", "too-large")),
    "endless comments": (endless(STREAM, chunk(b": hi\n" * 999)), ("unknown", "too-large")),
    "HTML": (lambda r: http(b"<h1>Welcome</h1>"), ("error", "malformed")),
    "deep nesting": (lambda r: http(b"[" * 50_000), ("error", "malformed")),
    "another id": (lambda r: http({"id": 0, "result": {"content": []}}), ("error", "wrong-id")),
    "accepted only": (lambda r: http(status=202), ("error", "http-202")),
    "a redirect": (lambda r: http(status=307, Location="/elsewhere"), ("error", "http-307")),
}


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_is_recorded_as_what_it_is_and_spoils_no_later_call(rig, scripted, name):
    script, expected = REPLIES[name]
    server = scripted(lambda request: script(request) if len(server.requests) <= 2 else answer(request))
    rig = rig(server.url, era=MODERN, max_reply_bytes=100_000)
    assert ends(rig.send(3)) == [expected, expected, ANSWER]
    assert [request.message["id"] for request in server.requests] == [1, 2, 3]


@pytest.mark.parametrize("script", [lambda request: b"", dripping])
def test_the_timeout_covers_the_whole_reply(rig, scripted, script):
    record = rig(scripted(script).url, era=MODERN, timeout=0.2).one()
    assert (record.outcome, record.code) == ("unknown", "timeout")
    assert record.done - record.sent >= 0.2


def test_a_compression_bomb_is_never_unpacked(rig, scripted):
    bomb = http(gzip.compress(bytes(30_000_000)), Content_Encoding="gzip")
    rig = rig(scripted(lambda request: bomb).url, era=MODERN, max_reply_bytes=100_000)
    tracemalloc.start()
    try:
        record = rig.one()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert record.code == "too-large"
    assert peak < 3_000_000


def test_a_known_head_does_not_vouch_for_a_short_body(rig, scripted):
    server = scripted(lambda r: answer(r) if len(server.requests) < 3 else [answer(r)[:-1], CLOSE])
    assert ends(rig(server.url, era=MODERN).send(3)) == [ANSWER, ANSWER, ("unknown", "cut-off")]
