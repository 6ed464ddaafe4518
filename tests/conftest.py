import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support.harness")

from tests.support.harness import Lab  # noqa: E402
from tests.support.network import Network, why_unavailable  # noqa: E402

settings.register_profile(
    "untimed", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("untimed")


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def network():
    if why := why_unavailable():
        pytest.skip(why)
    network = Network()
    yield network
    network.close()
