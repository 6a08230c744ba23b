import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.model.errors import InputError
from outrider.model.hostlist import compress, expand


def test_expanding():
    expected = {
        "": "",
        "n[1-3,7],login": "n1 n2 n3 n7 login",
        "n[08-11]": "n08 n09 n10 n11",
        "n[9-10]": "n9 n10",
        "r[1-2]n[1-2].ib": "r1n1.ib r1n2.ib r2n1.ib r2n2.ib",
        "b a,,b\nn[1, 2],": "b a n1 n2",
        "10.0.0.[1-2]": "10.0.0.1 10.0.0.2",
    }
    assert {text: " ".join(expand(text)) for text in expected} == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[1-4", "brackets do not pair up"),
        ("n[[1]]", "brackets do not pair up"),
        ("n[4-1]", "runs backwards"),
        ("n[a-c]", "numbers and ranges"),
        ("n[]", "numbers and ranges"),
        ("n$(id)", "only letters"),
        ("--help", "does not start with -"),
        ("n[1-999999999999999999]", "more than 100,000"),
        ("a[1-1000]b[1-1000]c[1-1000]", "more than 100,000"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(InputError, match=cause):
        expand(text)


def test_compressing():
    assert compress(["n1", "n2", "n3", "n7", "login", "g099", "g100", "x5"]) == "n[1-3,7],login,g[099-100],x5"
    assert compress([]) == ""


@given(st.lists(st.tuples(st.sampled_from(["n", "gpu-", "r1n", ""]), st.text("0019", max_size=3)).map("".join)))
def test_compressing_keeps_names_and_order(names):
    names = [name for name in names if name]
    assert expand(compress(names)) == list(dict.fromkeys(names))


@given(st.text("n[]-,019 ", max_size=12) | st.text(max_size=6))
def test_any_text_gives_names_or_a_clear_error(text):
    try:
        names = expand(text)
    except InputError:
        return
    assert expand(compress(names)) == names
