import pytest

from outrider.diagnosis import blocks, measure
from outrider.model.facts import NodeExit, Series
from outrider.model.plan import Metric

CLEAN = NodeExit(code=0)
LOSS = r"loss=(\S+)"


def reporting(rank=0, **series):
    return NodeExit(rank, code=0, metrics=series)


@pytest.mark.parametrize(("reduce", "value"), [("last", 2.0), ("min", 1.0), ("max", 6.0), ("mean", 3.0)])
def test_values_are_reduced_across_blocks(ended, reduce, value):
    log = ("-\n" * blocks.BLOCK_SIZE).join(["loss=3 loss=1\n", "loss=6\rloss=3\rloss=2\n", ""])
    assert ended(CLEAN, log=log, metrics={"loss": Metric(LOSS, reduce)}).metrics == {"loss": value}


@pytest.mark.parametrize(
    ("text", "value"),
    [("2.5.", 2.5), ("-1e-3,", -0.001), ("1,234.5", 1234.5), (".5", 0.5), ("3.", 3.0), ("\x1b[1m7\x1b[0m", 7.0)],
)
def test_numbers_are_read_as_programs_print_them(ended, text, value):
    assert ended(CLEAN, log=f"loss={text}\n", metrics={"loss": Metric(LOSS)}).metrics == {"loss": value}


def test_anchors_hold_for_each_line_and_a_group_is_optional(ended):
    assert ended(CLEAN, log="1\r\n2\r\nx 3\r\n", metrics={"n": Metric(r"^\d+$")}).metrics == {"n": 2.0}


def test_a_huge_line_counts_each_value_once_and_whole(ended):
    log = "".join(f"loss={100_000 + number} {'-' * 20} " for number in range(3001))
    assert ended(CLEAN, log=log, metrics={"loss": Metric(LOSS, "mean")}).metrics == {"loss": 101_500.0}


@pytest.mark.parametrize(
    ("log", "reduce", "cause", "evidence"),
    [
        ("loss=2.5", "last", None, ""),
        ("loss=1", "last", None, ""),
        ("loss=nan loss=2", "last", None, ""),
        ("loss=2.75", "last", "metric-out-of-range", "loss = 2.75, above the maximum of 2.5"),
        ("loss=2.5000000000001", "last", "metric-out-of-range", "loss = 2.5000000000001, above the maximum of 2.5"),
        ("loss=0.5", "last", "metric-out-of-range", "loss = 0.5, below the minimum of 1"),
        ("loss=2 loss=NaN", "last", "metric-not-finite", "loss = nan"),
        ("loss=2 loss=nan loss=2", "min", "metric-not-finite", "loss = nan"),
        ("loss=inf", "last", "metric-not-finite", "loss = inf"),
        ("loss=1,5", "last", "metric-not-finite", "loss = nan"),
        ("done", "last", "metric-missing", rf"loss: no line matches {LOSS}"),
        (None, "last", "metric-missing", rf"loss: no line matches {LOSS}"),
    ],
)
def test_a_metric_is_held_to_its_limits(ended, log, reduce, cause, evidence):
    judgement = ended(CLEAN, log=log, metrics={"loss": Metric(LOSS, reduce, 1, 2.5)})
    assert (judgement.verdict, judgement.cause, judgement.evidence) == (cause and "user", cause, evidence)


def test_a_failed_job_keeps_its_cause_and_its_finite_metrics(ended):
    metrics = {"loss": Metric(LOSS, max=1), "norm": Metric(r"norm=(\S+)")}
    judgement = ended(NodeExit(code=1), log="loss=2 norm=nan\nKeyError: 'x'", metrics=metrics)
    assert (judgement.cause, judgement.metrics) == ("bug", {"loss": 2.0})


@pytest.mark.parametrize(("reduce", "value"), [("last", 2.0), ("min", 1.0), ("max", 9.0), ("mean", 4.0)])
def test_reported_values_are_reduced_across_ranks(ended, reduce, value):
    exits = reporting(1, loss=Series(9, 9, 9, 9, 1)), reporting(0, loss=Series(2, 1, 2, 3, 2))
    assert ended(*exits, metrics={"loss": Metric(reduce=reduce)}).metrics == {"loss": value}


def test_an_undeclared_metric_is_kept_and_must_be_finite_on_every_rank(ended):
    good = reporting(0, loss=Series(2, 1, 2, 3, 2))
    assert ended(good, ending=None).metrics == {"loss": 2.0}
    assert ended(good, reporting(1, loss=Series(None, None, None, None, 1))).cause == "metric-not-finite"


def test_a_job_that_was_stopped_may_lack_a_metric_but_not_miss_its_limit(ended):
    stopped = NodeExit(code=143, stopped="asked")
    keys = {"metrics": {"loss": Metric(LOSS, max=1), "absent": Metric()}, "stopped_after": measure}
    judgement = ended(stopped, log="loss=0.5", **keys)
    assert (judgement.verdict, judgement.metrics) == (None, {"loss": 0.5})
    assert ended(stopped, log="loss=2", **keys).cause == "metric-out-of-range"
