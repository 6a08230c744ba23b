"""Repositories to clone, and ways to prepare from a thread or from a process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from outrider.node import workspace
from tests.support import ROOT

# As on a node: no site packages, and under another package's name.
_NODE = """
import json, os, sys
sys.path.append(sys.argv[1])
from node.workspace import WorkspaceError, prepare, preparation
preparation._SILENCE_LIMIT = float(os.environ.get("SILENCE_LIMIT", 60))
exec(os.environ.get("SABOTAGE", ""))
try:
    print(prepare(json.loads(sys.argv[2]), image=None, environ=os.environ, output=2, should_stop=lambda: False))
except WorkspaceError as error:
    print(error, file=sys.stderr)
    sys.exit(error.exit_code)
"""


def prepare(path, *, image=None, environ=None, log=None, should_stop=lambda: False, **spec):
    with open(log, "ab") if log else tempfile.TemporaryFile() as output:
        tree = workspace.prepare(
            _spec(path, spec),
            image=image,
            environ={**os.environ, **(environ or {})},
            output=output.fileno(),
            should_stop=should_stop,
        )
    return Path(tree)


def start_node(path, *, environ=None, wrapper=(), **spec):
    node = [sys.executable, "-I", "-S", "-c", _NODE, ROOT / "src/outrider", json.dumps(_spec(path, spec))]
    return subprocess.Popen(
        [*wrapper, *node],
        env={**os.environ, **(environ or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def tree_of(process):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return Path(output.strip())


def _spec(path, spec):
    return {name: str(value) if isinstance(value, Path) else value for name, value in {"path": path, **spec}.items()}


def trees_beside(path):
    store = path.with_name(f".{path.name}.outrider")
    return sorted(tree for tree in store.glob("*-*") if tree.is_dir() and not tree.is_symlink())


def until_exists(path):
    """Shell text."""
    return f"until [ -e {path} ]; do sleep 0.02; done"


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(repository, version):
    (repository / "version").write_text(version)
    git(repository, "add", ".")
    git(repository, "commit", "-qm", version)
    return git(repository, "rev-parse", "HEAD")
