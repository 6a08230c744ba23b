"""A small suite to stand in for yours."""

import bz2
import gzip
import zlib

import pytest


@pytest.mark.parametrize("codec", [bz2, gzip, zlib], ids=lambda codec: codec.__name__)
@pytest.mark.parametrize("size", [0, 1, 1000, 100_000])
def test_round_trip(codec, size):
    data = bytes(index % 251 for index in range(size))
    assert codec.decompress(codec.compress(data)) == data
