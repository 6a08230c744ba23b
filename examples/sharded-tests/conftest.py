"""Deal the tests out among the shards. Outside Outrider there is one shard, which gets them all."""

import os


def pytest_collection_modifyitems(config, items):
    index, count = int(os.environ.get("OUTRIDER_INDEX", 0)), int(os.environ.get("OUTRIDER_COUNT", 1))
    # By sorted name, so that the shards agree even where a plugin shuffles the tests.
    mine = set(sorted(item.nodeid for item in items)[index::count])
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in mine])
    items[:] = [item for item in items if item.nodeid in mine]
