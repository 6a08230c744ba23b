import os
import textwrap

import pytest

from tests.pools.conftest import toy  # noqa: F401
from tests.support import ROOT


@pytest.fixture
def suite(pytester, monkeypatch):
    """Run a test file, with only the plugins that it needs, since loading the others takes longest.

    One that imports more of Outrider must run `apart`: pytester unloads new modules, which leaves two of each class.
    """
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def run(source, *args, apart=False):
        pytester.makepyfile(test_suite="import os, pytest, outrider\n" + textwrap.dedent(source))
        runner = pytester.runpytest_subprocess if apart else pytester.runpytest_inprocess
        return runner("-p", "outrider.pytest_plugin", "-p", "no:cacheprovider", "--strict-markers", *args)

    return run
