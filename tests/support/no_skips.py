"""A pytest plugin that fails a run in which a test was skipped, so that a missing tool cannot pass for success."""

import pytest


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in reporter.stats.get("skipped", ()):
        reporter.write_line(f"\n{report.nodeid} must not be skipped here. {report.longrepr[-1]}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
