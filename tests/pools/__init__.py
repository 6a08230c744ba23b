import pytest

pytest.register_assert_rewrite("tests.pools.store_contract")
