import pytest

from tests.wire.rig import Rig


@pytest.fixture
def rig():
    """Makes rigs, and closes their channels after the test."""
    made = []

    def make(*arguments, **options):
        made.append(Rig(*arguments, **options))
        return made[-1]

    yield make
    for each in made:
        each.channel.close()
