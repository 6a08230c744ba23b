import re
from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from outrider.model import facts, names, records, state
from tests.core.bench import Bench, job


def test_every_kind_of_record_has_a_meaning():
    assert set(state._MEANINGS) == set(get_args(records.Record))


@given(st.text(st.characters()) | st.text("aB9 .-/["))
def test_any_job_name_gives_a_dns_label_and_a_plain_folder_name(text):
    attempt, folder = names.attempt_name("0123456789", text, 99_999, 99), names.folder_name(text)

    assert re.fullmatch(r"or-0123456789(-[a-z0-9]+)+-99999-99", attempt)
    assert len(attempt) <= 52
    assert re.fullmatch(r"[^./-][^/\s]*", folder)
    assert len(folder.encode()) <= 240


def test_an_exit_record_that_names_no_node_adds_none():
    bench = Bench(job("a"))
    (attempt,) = bench.state.live.values()

    bench.feed(facts.Gone(attempt.name, exits=(facts.NodeExit(stopped="lease"),)))

    assert attempt.nodes == ()
