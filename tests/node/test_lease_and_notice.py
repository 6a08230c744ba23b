import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.node.lease import Lease
from outrider.node.notice import build_notice, merge_notices


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "lease").write_text("0")
    (tmp_path / "claim").symlink_to("token")
    return tmp_path / "lease"


def test_a_lease_lasts_for_as_long_as_its_file_changes(file, clock):
    lease = Lease(str(file), 60, clock)
    for beat in range(1, 10):
        clock.sleep(59)
        assert not lease.expired()
        file.write_text(str(beat))
        assert not lease.expired()

    clock.sleep(61)

    assert lease.expired()


def test_unreadable_is_not_expired_but_wiped_is(file, clock):
    lease = Lease(str(file), 60, clock)
    file.unlink()
    file.mkdir()
    clock.sleep(1000)
    assert not lease.expired()

    file.rmdir()
    assert not lease.expired()
    clock.sleep(61)

    assert lease.expired()


def test_a_read_that_stalled_proves_nothing(file, clock, monkeypatch):
    lease = Lease(str(file), 60, clock)
    clock.sleep(30)
    monkeypatch.setattr(lease, "_read", lambda: clock.sleep(50) or b"0")

    assert not lease.expired()


def test_a_lease_that_only_looks_stale_is_saved_by_its_next_beat(file, clock):
    os.utime(file, (0, 0))  # the runner's clock is decades behind
    lease, claim = Lease(str(file), 60, clock), str(file.with_name("claim"))

    assert lease.was_over_before(claim, clock.sleep)
    assert not lease.was_over_before(claim, lambda seconds: file.write_text("1"))


def test_a_fresh_lease_costs_no_wait(file, clock):
    assert not Lease(str(file), 60, clock).was_over_before(str(file.with_name("claim")), clock.sleep)
    assert clock.now == 0


NODES = ["a", "b", "c", "c"]


def test_other_peoples_nodes_give_no_notice_unless_they_share_a_domain_with_ours():
    assert build_notice("drain", 5, ["x"], NODES, [["y", "a"]]) is None
    assert build_notice("drain", 0, ["x"], NODES, [["x", "c"]]) == {
        "reason": "drain",
        "deadline": None,
        "nodes": ["c"],
        "ranks": [2, 3],
        "ranks_by_node": {"c": [2, 3]},
    }


notices = st.builds(
    lambda reason, deadline, nodes: build_notice(reason, deadline, nodes, NODES, []),
    st.sampled_from(["drain", "preemption", "terminated"]),
    st.sampled_from([None, 0, 10, 20]),
    st.sets(st.sampled_from("abc"), min_size=1),
)


@given(notices, notices)
def test_ranks_agree_on_the_merged_notice_and_the_earliest_deadline_wins(one, other):
    merged = merge_notices(one, other)

    assert merged == merge_notices(other, one) == merge_notices(merged, one)
    assert merged["deadline"] == min(filter(None, [one["deadline"], other["deadline"]]), default=None)
    assert set(merged["ranks"]) == {*one["ranks"], *other["ranks"]}
