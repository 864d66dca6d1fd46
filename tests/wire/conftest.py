import pytest

from tests.wire.rig import Rig
from tests.wire.scripted import Scripted


@pytest.fixture
def rig(scripted):
    """Makes rigs, and closes their channels before the scripted servers stop."""
    made = []

    def make(*arguments, **options):
        made.append(Rig(*arguments, **options))
        return made[-1]

    yield make
    for each in made:
        each.channel.close()


@pytest.fixture
def scripted():
    servers = []

    def make(script):
        servers.append(Scripted(script))
        return servers[-1]

    yield make
    for server in servers:
        server.shutdown()
        server.server_close()
