import contextlib

import pytest

from tests.kubernetes.cluster import running, why_unavailable


@pytest.fixture(scope="session")
def cluster():
    if why := why_unavailable():
        pytest.fail(why)
    with running() as cluster:
        yield cluster


@pytest.fixture
def new_namespace(cluster):
    from tests.kubernetes.namespace import Namespace

    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Namespace(cluster)))


@pytest.fixture
def team(new_namespace):
    """A namespace with the coordinator on SQLite."""
    (namespace := new_namespace()).start_coordinator()
    return namespace
