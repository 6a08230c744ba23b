"""The jobs of one `each` survey as trials of their hosts: which went well, and which did not."""

import math
from collections.abc import Collection, Sequence

from msgspec import Struct

from outrider.model.state import JobState
from outrider.reports import metrics
from outrider.reports.metrics import Direction

TOLERANCE = 0.15  # how far behind its peers a value may fall, as a share of theirs
NOISE_WIDTHS = 4  # and how many standard deviations of theirs, where that is more
_DEVIATIONS_PER_MAD = 1.4826


class Shortfall(Struct, gc=False):
    metric: str
    value: float
    usual: float
    direction: Direction

    @property
    def size(self) -> float:
        return abs(self.value - self.usual) / (abs(self.usual) or 1.0)


class Trial(Struct, gc=False, eq=False):
    job: JobState
    hosts: tuple[str, ...]
    metrics: dict[str, float]
    cause: str | None  # why it did not pass
    blamed: tuple[str, ...]
    shortfall: Shortfall | None = None

    @property
    def bad(self) -> bool:
        return self.cause is not None or self.shortfall is not None


def trials_of(jobs: Sequence[JobState], pardoned: Collection[str]) -> list[Trial]:
    """The jobs that say something about their hosts. All of `jobs` run the same command."""
    trials = [trial for job in jobs if (trial := _trial(job, pardoned))]
    for name in metric_names(trials):
        _mark_shortfalls(name, [trial for trial in trials if name in trial.metrics])
    return trials


def metric_names(trials: Sequence[Trial]) -> list[str]:
    """Those that the scenario names come first."""
    measured = dict.fromkeys(name for trial in trials for name in trial.metrics)
    return sorted(measured, key=lambda name: name not in trials[0].job.job.metrics)


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _trial(job: JobState, pardoned: Collection[str]) -> Trial | None:
    if not job.recent_attempts or job.outcome not in ("passed", "failed", "errored"):
        return None
    hosts = job.job.hosts or job.attempts[-1].nodes
    if job.outcome == "passed":
        return Trial(job, hosts, job.metrics, None, ())
    judgement = job.attempts[-1].judgement
    if judgement is None or judgement.verdict in (None, "preempted"):
        return None  # it never got its machines, or was not left to finish
    if judgement.verdict == "infra" and len(hosts) == 1 and not judgement.blamed:
        return None  # a registry, say, kept the test from running
    blamed = () if judgement.cause in pardoned else judgement.blamed
    return Trial(job, hosts, job.metrics, judgement.cause or job.outcome, blamed)


def _mark_shortfalls(name: str, trials: Sequence[Trial]) -> None:
    values = [trial.metrics[name] for trial in trials]
    if min(values) == max(values):
        return
    direction = metrics.direction(trials[0].job.job, name) or _likely_direction(trials, values)
    laggards = _laggards(trials, values, direction)
    sound = [value for trial, value in zip(trials, values, strict=True) if laggards.isdisjoint(trial.hosts)] or values
    usual = _better_median(sound, direction)
    if usual == 0:
        return  # a count of errors, say, for which only a limit can tell what is too many
    noise = _DEVIATIONS_PER_MAD * median([abs(value - usual) for value in sound]) if len(sound) >= 4 else 0.0
    margin = max(TOLERANCE * abs(usual), min(NOISE_WIDTHS * noise, abs(usual) / 2))
    job = trials[0].job.job
    limit_is_attainable = not metrics.out_of_range(job, name, usual)
    for trial, value in zip(trials, values, strict=True):
        behind = (usual - value) * direction
        if behind > margin or (behind > 0 and limit_is_attainable and metrics.out_of_range(job, name, value)):
            shortfall = Shortfall(name, value, usual, direction)
            if trial.shortfall is None or shortfall.size > trial.shortfall.size * 1.25:  # near ties keep one metric
                trial.shortfall = shortfall


def _laggards(trials: Sequence[Trial], values: Sequence[float], direction: Direction) -> set[str]:
    """The hosts that fall behind even at their best.

    One slow node of four spoils half of all pairs, so the plain median of the pairs would not be a healthy value.
    """
    best: dict[str, float] = {}
    for trial, value in zip(trials, values, strict=True):
        merit = value * direction
        for host in trial.hosts:
            if merit > best.get(host, -math.inf):
                best[host] = merit
    usual = _better_median(list(best.values()), 1) if best else 0.0
    return {host for host, value in best.items() if usual - value > TOLERANCE * abs(usual)}


def _likely_direction(trials: Sequence[Trial], values: Sequence[float]) -> Direction:
    """Where nothing says which way is better, the odd ones out are the minority."""
    low, high = len(_laggards(trials, values, 1)), len(_laggards(trials, values, -1))
    return -1 if high and (not low or high < low) else 1


def _better_median(values: Sequence[float], direction: Direction) -> float:
    return sorted(values, reverse=direction < 0)[len(values) // 2]
