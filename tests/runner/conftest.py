import pytest

from tests.runner.rig import serving_demo


@pytest.fixture(scope="package")
def demo():
    with serving_demo() as serving:
        yield serving
