import os

import pytest

from tests.workspace.helpers import commit, git


@pytest.fixture(autouse=True)
def plain_git(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "volume" / "code"


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    (folder / "package").mkdir(parents=True)
    (folder / "package" / "module.py").write_text("answer = 42\n")
    (folder / "version").write_text("one")
    return folder


@pytest.fixture
def repository(source):
    git(source, "init", "-q", "-b", "main")
    commit(source, "one")
    return source
