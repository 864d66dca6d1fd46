"""The witnesses' own HTTP requests, which must not stall the servers that share their process."""

import ssl
from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeVar

import gevent
import httpx
from gevent import monkey

T = TypeVar("T")


@cache
def _trusted() -> ssl.SSLContext:
    """The system's certificates, which are slow to load."""
    return ssl.create_default_context()


def http_client(run: str, headers: Mapping[str, str], timeout: float) -> httpx.Client:
    return httpx.Client(
        headers={"User-Agent": "injflood", "X-Injflood-Run": run} | dict(headers),
        timeout=httpx.Timeout(timeout, connect=min(timeout, 5)),
        verify=_trusted(),
        trust_env=False,
        follow_redirects=False,
    )


def cooperatively(work: Callable[[], T]) -> T:
    """Run blocking socket code: here if the process is monkey-patched, else on a thread."""
    if monkey.is_module_patched("socket"):
        return work()

    def attempt() -> tuple[T] | Exception:
        try:
            return (work(),)
        except Exception as error:  # the pool would print it
            return error

    result: tuple[T] | Exception = gevent.get_hub().threadpool.apply(attempt)
    if isinstance(result, Exception):
        raise result
    return result[0]
