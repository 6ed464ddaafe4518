import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support.harness", "tests.e2e.warm_start.comparison")

from tests.support.bare_python import make_bare_python  # noqa: E402
from tests.support.harness import BIN, Lab, kill_all, wait_until  # noqa: E402
from tests.support.network import Network, why_unavailable  # noqa: E402

pytest_plugins = ["tests.support.skips"]

settings.register_profile(
    "untimed", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("untimed")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker("processes")


def pytest_collection_finish():
    """Otherwise each full collection in a test would go through all of torch and JAX."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    return make_bare_python(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def lab(tmp_path, request):
    frameworks = request.node.get_closest_marker("frameworks")
    is_bare = frameworks and not frameworks.args[0]
    lab = Lab(tmp_path, request.getfixturevalue("bare_python") if is_bare else BIN)
    yield lab
    lab.close()


@pytest.fixture
def network():
    if why := why_unavailable():
        pytest.skip(why)
    network = Network()
    yield network
    network.close()


@pytest.fixture
def cgroup(lab):
    """A memory cgroup below our own, with a limit of 2 GiB."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path for _, controllers, path in lines}
    parent = f"memory{paths['memory']}" if "memory" in paths else f".{paths['']}"
    folder = Path("/sys/fs/cgroup", parent, f"lab-{lab.environment['TEST_LAB']}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"can't make a cgroup: {error}")
    try:
        limit = folder / ("memory.limit_in_bytes" if "memory" in paths else "memory.max")
        if not limit.exists():
            pytest.skip("our cgroup doesn't delegate the memory controller")
        limit.write_text(str(2 * 2**30))
        yield folder
    finally:
        members = folder / "cgroup.procs"
        wait_until(lambda: kill_all(lab.living()) or not members.read_text())
        folder.rmdir()
