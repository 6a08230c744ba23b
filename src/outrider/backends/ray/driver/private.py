"""Every use of Ray that is not public API. Each raises ImportError or AttributeError once Ray has dropped it."""

from __future__ import annotations


def draining_nodes() -> dict[str, int]:
    """Deadlines in epoch milliseconds, or 0 for none, by node id. No public call or page shows a drain."""
    from ray._private.state import state

    return dict(state.get_draining_nodes())


def read_package(uri: str) -> bytes | None:
    """The Jobs API can upload a package, but not download one."""
    from ray.experimental.internal_kv import _internal_kv_get

    content: bytes | None = _internal_kv_get(uri)
    return content
