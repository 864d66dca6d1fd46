import threading

import pytest

from tests.demo.rig import Provider


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package")
def provider_server():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def provider(provider_server):
    provider_server.reset()
    yield provider_server
    provider_server.released.set()
