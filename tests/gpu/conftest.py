import os

import pytest

from tests.gpu.jobs import DEVICE, Jobs
from tests.gpu.report import Report
from tests.support import harness


def pytest_configure(config):
    if path := os.environ.get("TESTS_REPORT"):
        # One case that hangs must leave time for the others.
        harness.PATIENCE = 75
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(Report(path, DEVICE))


@pytest.fixture
def patience(monkeypatch):
    """For a case that compiles, or runs two jobs at once."""
    monkeypatch.setattr(harness, "PATIENCE", 170)


@pytest.fixture
def jobs(lab):
    return Jobs(lab)
