"""A scheduler that keeps the back-end protocol, and is otherwise as unhelpful as it may be.

It loses requests and replies, lags, repeats itself, leaves facts out, ignores cancels and loses nodes.
"""

from dataclasses import dataclass, field

from outrider.model import facts
from outrider.model.facts import Ending, NodeExit
from outrider.model.plan import Job
from outrider.model.records import Judgement

NODES = ("n1", "n2", "n3", "n4")
FATES = ["pass"] * 6 + ["user", "infra", "infra", "unclear", "preempted", "preempted", "hang"]


@dataclass
class Submission:
    name: str
    job: Job
    nodes: tuple[str, ...]
    phase: str = "queued"  # then running, finished, gone
    fate: str | None = None  # how it really ended
    started: bool = False
    exits: tuple[NodeExit, ...] = ()
    history: list = field(default_factory=list)


class FakeCluster:
    def __init__(self, world):
        self._world, self._rng = world, world.rng
        self.submissions = {}
        self._told_until = {}

    def submit(self, attempt, job):
        name, roll = attempt.name, self._rng.random()
        if roll < 0.02:
            self._tell(facts.Rejected(name, "invalid account"))
        elif roll < 0.15:
            self._tell(facts.Deferred(name, "full, or the request was lost", outage=roll < 0.08))
        else:
            assert name not in self.submissions, f"{name} was submitted twice"
            preferred = sorted(NODES, key=lambda node: (node in attempt.avoid, self._rng.random()))
            self.submissions[name] = submission = Submission(name, job, tuple(preferred[: job.nodes]))
            reply_lost = roll < 0.3
            self._note(submission, facts.Accepted(name, f"id-{name}"), lag=10 if reply_lost else 0)
            self._note(submission, facts.Queued(name, "Priority"), may_omit=True)
            self._world.later(self._rng.choice([0.1, 1, 7, 12]), lambda: self._start(submission))

    def cancel(self, name):
        submission = self.submissions.get(name)
        if submission and self._rng.random() < 0.85:
            self._world.later(self._rng.uniform(0, 3), lambda: self._end(submission, "cancelled"))

    def adopt(self, name):
        """A new runner hears the whole story again."""
        self._told_until.pop(name, None)
        if name not in self.submissions:
            self._tell(facts.Deferred(name, "never arrived"))
            return
        for fact in self.submissions[name].history:
            self._tell(fact)

    def kill_node(self):
        node = self._rng.choice(NODES)
        for submission in self.submissions.values():
            if submission.phase == "running" and node in submission.nodes:
                self._end(submission, "node-failure")

    def judge(self, name, cut_short):
        submission = self.submissions[name]
        if cut_short or submission.fate == "pass":
            return Judgement()
        if submission.fate in ("infra", "node-failure"):
            return Judgement("infra", submission.fate, blamed=submission.nodes[:1])
        if submission.fate == "cancelled":  # the only stop that is left to judge
            return Judgement("preempted" if submission.job.resumable else "user", "time-limit")
        return Judgement(submission.fate, submission.fate)

    def _start(self, submission):
        if submission.phase != "queued":
            return
        submission.phase, submission.started = "running", True
        job = submission.job
        self._note(submission, facts.Placed(submission.name, submission.nodes), may_omit=True)
        # Jobs may be waiting to hear that a server runs, and it never ends to tell them otherwise.
        fate = "hang" if job.stop_after and self._rng.random() < 0.8 else self._rng.choice(FATES)
        self._note(submission, facts.Started(submission.name, submission.nodes), may_omit=fate != "hang")
        if job.resumable and self._rng.random() < 0.5:
            self._note(submission, facts.Saved(submission.name))
        if fate != "hang" or not (job.stop_after or job.time_limit):
            self._world.later(self._rng.uniform(0, 12), lambda: self._end(submission, fate.replace("hang", "pass")))

    def _end(self, submission, fate):
        if submission.phase not in ("queued", "running"):
            return
        if submission.phase == "running" and fate != "node-failure":
            how = {"pass": {"code": 0}, "cancelled": {"code": 143, "stopped": "asked"}}.get(fate, {"code": 1})
            how["notice"] = "preemption" if fate == "preempted" else None
            submission.exits = tuple(NodeExit(rank, node, **how) for rank, node in enumerate(submission.nodes))
            self._note(submission, facts.Finished(submission.name, submission.exits))
        submission.phase, submission.fate = "finished", fate
        lingers = 1000 if self._rng.random() < 0.02 and submission.exits else self._rng.uniform(0, 6)
        self._world.later(lingers, lambda: self._let_go(submission))

    def _let_go(self, submission):
        submission.phase = "gone"
        kind = submission.fate if submission.fate in ("cancelled", "node-failure", "preempted") else "exited"
        self._note(submission, facts.Gone(submission.name, Ending(kind), submission.exits))

    def _note(self, submission, fact, lag=0, may_omit=False):
        submission.history.append(fact)
        if not (may_omit and self._rng.random() < 0.25):
            self._tell(fact, lag)
        if self._rng.random() < 0.1:
            self._world.tell(fact, self._told_until.get(fact.attempt, 0) + 15)

    def _tell(self, fact, lag=0):
        """One attempt's facts arrive late, but in order."""
        due = max(self._told_until.get(fact.attempt, 0), self._world.now + lag + self._rng.choice([0, 0, 0.5, 4]))
        self._told_until[fact.attempt] = due
        self._world.tell(fact, due)


class FakePool:
    """First come, first served, and shared with a stranger who sometimes takes all of it."""

    def __init__(self, world, size):
        self._world, self._size = world, size
        self.held, self.line = {}, {}

    def request(self, name, units):
        self.line[name] = units
        self._grant()

    def release(self, name):
        self.line.pop(name, None)
        self.held.pop(name, None)
        self._grant()

    def keep_only(self, names):
        self.line = {name: units for name, units in self.line.items() if name == "stranger"}
        self.held = {name: units for name, units in self.held.items() if name in names or name == "stranger"}
        self._grant()

    def admit_stranger(self):
        if "stranger" not in self.held:
            self.request("stranger", self._size)
            self._world.later(self._world.rng.uniform(5, 40), lambda: self.release("stranger"))

    def _grant(self):
        for name, units in list(self.line.items()):
            if sum(self.held.values()) + units > self._size:
                return
            self.held[name] = self.line.pop(name)
            self._world.grant(name)
