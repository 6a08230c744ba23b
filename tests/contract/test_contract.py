"""The same promises on every back end, through the real command line."""

import json
import os
import signal

from junitparser import JUnitXml

from tests.contract.site import kill_runner_and_guard
from tests.support import wait_until

UNTIL_RELEASED = """command = 'echo "$OUTRIDER_JOB" >> "$SHARED/starts"; echo before; \
until [ -e "$SHARED/go" ]; do sleep 0.2; done; echo after'"""


def case(name):
    def declare(test):
        test.case = name
        return test

    return declare


def test_a_pass_and_a_failure_bring_back_status_log_metrics_and_test_cases(site, trial):
    trial.environ["TOKEN"] = "inherited-secret"
    trial.write(r"""
        [jobs."good $(x) ü"]
        command = '''
        echo "text=$TEXT job=$OUTRIDER_JOB attempt=$OUTRIDER_ATTEMPT token=${#TOKEN}"
        echo loss=0.25 >&2
        echo '<testsuite name="s"><testcase name="inner"/></testsuite>' > "$OUTRIDER_OUTPUT_DIR/junit.xml"
        '''
        env.TEXT = "a b 'c' \"d\" $(e) $$ `f` %j é"
        pass_env = ["TOKEN"]
        metrics.loss = { regex = 'loss=([\d.]+)', max = 1 }
        junit = "junit.xml"

        [jobs.bad]
        command = ["sh", "-c", 'echo "AssertionError: $1"; exit 200', "sh", "$(not) $$ expanded"]

        [jobs.later]
        command = "true"
        needs = ["bad"]
    """)

    jobs = trial.run(status=1)

    good, bad = jobs["good $(x) ü"], jobs["bad"]
    assert (good["outcome"], good["metrics"]) == ("passed", {"loss": 0.25})
    expected = """text=a b 'c' "d" $(e) $$ `f` %j é job=good $(x) ü attempt=1 token=16"""
    assert expected in trial.log(good["attempts"][0]).splitlines()
    assert "inner" in [test.name for suite in JUnitXml.fromfile(str(trial.out / "junit.xml")) for test in suite]
    (attempt,) = bad["attempts"]
    assert (bad["outcome"], attempt["exit_code"], attempt["verdict"]) == ("failed", 200, "user")
    assert attempt["nodes"]
    assert "AssertionError: $(not) $$ expanded" in trial.log(attempt)
    assert (jobs["later"]["outcome"], jobs["later"]["attempts"]) == ("skipped", [])
    assert [path for path in trial.out.rglob("*") if path.is_file() and b"inherited-secret" in path.read_bytes()] == []


@case("retry-elsewhere")
def test_a_fault_of_the_node_is_retried_on_another(site, trial):
    trial.write("""
        [jobs.job]
        command = '''
        if [ "$OUTRIDER_ATTEMPT" = 1 ]; then
          echo "RuntimeError: CUDA error: uncorrectable ECC error encountered"; exit 1
        fi
        '''
    """)

    first, second = trial.run(status=0)["job"]["attempts"]

    assert (first["verdict"], first["cause"], second["verdict"]) == ("infra", "gpu-ecc", None)
    assert set(first["nodes"]).isdisjoint(second["nodes"])


@case("gang")
def test_a_gang_shares_one_address_and_its_first_failure_ends_the_rest(site, trial):
    trial.write("""
        [jobs.meet]
        nodes = 2
        command = 'echo "rank $OUTRIDER_NODE_RANK/$OUTRIDER_NODES on $OUTRIDER_NODE at $MASTER_ADDR:$MASTER_PORT"'

        [jobs.break]
        nodes = 2
        after = ["meet"]
        command = 'if [ "$OUTRIDER_NODE_RANK" = 1 ]; then echo "ValueError: mine"; exit 7; fi; sleep 600'
    """)

    jobs = trial.run(status=1)

    (met,) = jobs["meet"]["attempts"]
    lines = sorted(line.split() for line in trial.log(met).splitlines() if line.startswith("rank "))
    assert [(words[1], words[3]) for words in lines] == [("0/2", met["nodes"][0]), ("1/2", met["nodes"][1])]
    assert lines[0][5] == lines[1][5]
    (broken,) = jobs["break"]["attempts"]
    assert (broken["exit_code"], broken["verdict"]) == (7, "user")


def test_an_interrupt_cancels_everything(site, trial):
    trial.write(f'[jobs.job]\nrepeat = 2\n{UNTIL_RELEASED}\n[jobs.later]\ncommand = "true"\nafter = ["job"]')
    runner = trial.start()
    trial.await_lines("starts", 2)

    runner.send_signal(signal.SIGINT)

    assert runner.wait(200) == 130
    assert [job["outcome"] for job in trial.finished().values()] == ["cancelled"] * 3


@case("queue-timeout")
def test_a_job_that_gets_no_machines_is_stopped_and_skipped(site, trial):
    trial.write(
        '[jobs.job]\ncommand = \'echo ran >> "$SHARED/starts"\'\nqueue_timeout = "5s"\non_no_capacity = "skip"\n'
        + site.unplaceable()
    )

    trial.command("run", trial.scenario, "--out", trial.out, status=0)

    job = json.loads((trial.out / "results.json").read_text())["jobs"][0]
    assert job["outcome"] == "skipped"
    assert job["reason"].startswith("no capacity")
    assert trial.lines("starts") == []
    assert trial.finished()


@case("lost-reply")
def test_a_submit_whose_reply_is_lost_runs_once(site, trial):
    trial.write("[jobs.job]\ncommand = 'echo ran >> \"$SHARED/starts\"'")
    trial.environ.update(site.lose_a_submit_reply())

    assert len(trial.run(status=0)["job"]["attempts"]) == 1
    assert trial.lines("starts") == ["ran"]


@case("resume")
def test_a_resume_after_kill_adopts_the_live_jobs(site, trial):
    trial.write(f'[jobs.job]\nrepeat = 2\n{UNTIL_RELEASED}\n[jobs.later]\ncommand = "true"\nneeds = ["job"]')
    runner = trial.start()
    trial.await_lines("starts", 2)
    os.killpg(runner.pid, signal.SIGKILL)
    runner.wait()

    resumed = trial.start()
    wait_until(lambda: len(list((trial.out / "journal").glob("*.jsonl"))) == 2)
    (trial.shared / "go").touch()

    assert resumed.wait(200) == 0
    jobs = trial.finished()
    assert sorted(trial.lines("starts")) == ["job[0]", "job[1]"]
    assert [len(job["attempts"]) for job in jobs.values()] == [1, 1, 1]
    assert trial.log(jobs["job[0]"]["attempts"][0]).splitlines() == ["before", "after"]


@case("guard")
def test_the_guard_stops_a_dead_runners_jobs_and_a_resume_runs_them_again(site, trial):
    trial.write(f"[jobs.job]\nretries = 0\n{UNTIL_RELEASED}", top='orphan_grace = "1s"')
    runner = trial.start()
    trial.await_lines("starts", 1)

    os.killpg(runner.pid, signal.SIGKILL)

    wait_until(lambda: not site.live(), timeout=150)
    (trial.shared / "go").touch()
    trial.command("resume", trial.out, status=0)
    assert len(trial.finished()["job"]["attempts"]) == 2


@case("lease")
def test_jobs_stop_by_themselves_when_the_runners_machine_is_lost(site, trial):
    grace, margin = site.lease
    trial.write(
        f"[jobs.job]\nretries = 0\n{UNTIL_RELEASED}", top=f'orphan_grace = "{grace}"\nlease_margin = "{margin}"'
    )
    runner = trial.start()
    trial.await_lines("starts", 1)

    kill_runner_and_guard(runner, trial.out)

    wait_until(lambda: not site.live(), timeout=150)
    (trial.shared / "go").touch()
    trial.command("resume", trial.out, status=0)
    assert len(trial.finished()["job"]["attempts"]) == 2


@case("notice")
def test_every_rank_gets_notice_and_the_next_attempt_finds_the_checkpoint(site, trial):
    trial.write("""
        [jobs.job]
        nodes = 2
        resumable = true
        retries = 0
        command = '''
        saved="$OUTRIDER_CHECKPOINT_DIR/rank$OUTRIDER_NODE_RANK"
        if [ -e "$saved" ]; then echo "found $(cat "$saved")"; exit 0; fi
        trap : TERM
        echo "$OUTRIDER_NODE" >> "$SHARED/starts"
        until [ -e "$OUTRIDER_NOTICE_FILE" ]; do sleep 0.1 || :; done
        echo "state$OUTRIDER_NODE_RANK" > "$saved"
        echo "$(cat "$OUTRIDER_NOTICE_FILE")" >> "$SHARED/notices"
        '''
    """)
    runner = trial.start()
    node = trial.await_lines("starts", 2)[0]

    site.preempt(node)

    notices = [json.loads(line) for line in trial.await_lines("notices", 2)]
    site.restore()
    assert runner.wait(200) == 0
    first, second = trial.finished()["job"]["attempts"]
    for notice in notices:
        assert notice.keys() == {"reason", "deadline", "nodes", "ranks", "ranks_by_node"}
        assert first["nodes"].index(node) in notice["ranks_by_node"][node]
    assert first["verdict"] == "preempted"
    assert {"found state0", "found state1"} <= set(trial.log(second).splitlines())


@case("workspace")
def test_jobs_that_share_a_workspace_build_it_once(site, trial):
    (trial.shared / "source").mkdir()
    (trial.shared / "source" / "input").write_text("from the source\n")
    trial.write("""
        [workspaces.tree]
        path = "@SHARED@/tree"
        copy = "@SHARED@/source"
        build = 'echo built >> "$SHARED/builds"; cp input output'

        [jobs.job]
        repeat = 2
        workspace = "tree"
        command = 'cat output; [ "$PWD" = "$OUTRIDER_WORKSPACE" ]'
    """)

    jobs = trial.run(status=0)

    assert trial.lines("builds") == ["built"]
    assert all("from the source" in trial.log(job["attempts"][0]) for job in jobs.values())
