from contextlib import ExitStack

import pytest

from outrider.model.plan import Metric
from outrider.model.records import Judgement
from outrider.reports import write_all
from tests.reports.browser import chromium, opened
from tests.reports.stories import ASSERTION, ECC, Story, all_pairs, job, mixed, survey

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser):
    def show(story, **options):
        write_all(story.state, story.folder)
        return pages.enter_context(opened(browser, story.folder, **options))

    with ExitStack() as pages:
        yield show


def job_names(page):
    return page.locator("#jobs td.name").all_text_contents()


def slowed(hosts):
    peak = 120 if "n3" in hosts else 370
    measured = {"metrics": {"busbw_peak": peak}, "curve": ((1024, 1.0), (1 << 30, peak))}
    return (
        ("failed", Judgement("user", "metric-out-of-range", **measured))
        if peak < 300
        else ("passed", Judgement(**measured))
    )


def test_the_answer_needs_no_scripts(show, tmp_path):
    page = show(mixed(tmp_path), java_script_enabled=False)
    assert page.inner_text("h1") == "1 of 5 jobs failed, and the infrastructure failed 1 more"
    failures = page.inner_text("#failures")
    assert "The job's own fault (exception)" in failures
    assert "The infrastructure's fault (gpu-ecc)" in failures
    assert "one\ntwo\nAssertionError: 1 != 2" in failures


def test_jobs_filter_sort_and_open(show, tmp_path):
    page = show(mixed(tmp_path))
    assert job_names(page) == ["broken", "unlucky", "later", "flaky", "ok"]
    page.click("#jobs th >> text=Job")
    assert job_names(page) == ["broken", "flaky", "later", "ok", "unlucky"]
    page.fill("#jobs input", "ECC")
    assert job_names(page) == ["flaky", "unlucky"]
    page.click("#jobs button >> text=retried 1")
    assert job_names(page) == ["flaky"]

    page.locator("#jobs tbody tr").press("Enter")
    assert page.inner_text("#jobs .detail pre") == "uncorrectable ECC error"
    assert page.locator("#jobs .detail a").first.get_attribute("href") == "jobs/flaky/1/output.log"


def test_the_timeline_shows_waiting_running_and_lost_to_scale(show, tmp_path):
    page = show(mixed(tmp_path))
    bars = page.locator("#jobs tr", has_text="flaky").locator(".lane i").all()
    titles = [bar.get_attribute("title") for bar in bars]
    assert titles == ["waiting for 1s", "lost for 10s", "waiting for 11s", "running for 10s"]
    lane = page.locator(".lane").first.bounding_box()["width"]
    assert bars[-1].bounding_box()["width"] == pytest.approx(lane * 10 / 65, abs=1)


def test_a_survey_shows_its_suspect_in_words_table_map_and_curves(show, tmp_path):
    page = show(survey(tmp_path, all_pairs(10), slowed, metrics={"busbw_peak": Metric(min=300)}))
    assert page.inner_text("#findings b") == "n3"
    assert page.locator("#nodes tr:has(.badge) .name").all_text_contents() == ["n3"]
    assert page.locator("#nodes td:nth-child(4)").all_text_contents() == ["120"] + ["370"] * 9
    assert page.locator(".heat .named").all_text_contents() == ["n3", "n3"]
    assert page.locator(".heat .value").all_text_contents().count("120") == 18
    assert (page.locator(".curve").count(), page.locator(".curve.odd").count()) == (45, 9)
    assert "9 outside" in page.inner_text("#metrics")

    page.locator(".heat .value", has_text="120").first.hover(force=True)
    assert page.inner_text("#tip") == "n1 with n3: failed, busbw_peak 120"
    page.click("#nodes td >> text='n1'")
    assert len(job_names(page)) == 9


def test_names_and_logs_stay_text(show, tmp_path):
    words = '</script><img src=x onerror="console.log(1)"><!-- </pre>&amp;'
    story = Story(tmp_path, job(words), "caf\udce9\x1b", name=words)
    judgement = Judgement("infra", words, words, words, blamed=(words,), metrics={words: 1.0}, curve=((1, 1.0),))
    story.run(words, None, judgement, nodes=[words], log=words)
    story.run(words, "errored", judgement, nodes=[words], log=words)
    page = show(story)
    page.click("#jobs tbody tr")

    assert page.locator("img").count() == 0
    assert page.title().startswith(words)
    assert job_names(page) == [words, r"caf\udce9\x1b"]
    assert set(page.locator("pre, blockquote").all_text_contents()) == {words}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_colour_scheme_and_fits_a_phone(show, tmp_path, scheme):
    page = show(survey(tmp_path, all_pairs(4), slowed), color_scheme=scheme, viewport={"width": 390, "height": 800})
    red_of = "property => Number(getComputedStyle(document.body)[property].match(/\\d+/)[0])"
    contrast = page.evaluate(red_of, "backgroundColor") - page.evaluate(red_of, "color")
    assert contrast > 200 if scheme == "light" else contrast < -200
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_ten_thousand_jobs_make_a_small_page_that_can_reach_them_all(show, tmp_path):
    story = Story(tmp_path, *(f"shard[{index}]" for index in range(10_000)))
    for index, name in enumerate(story.state.jobs):
        story.run(name, *{7: ("failed", ASSERTION), 8: ("errored", ECC)}.get(index % 1000, ()))
    page = show(story)

    assert (tmp_path / "report.html").stat().st_size < 3_000_000
    assert page.locator("*").count() < 5000
    page.click("#jobs .more")
    assert len(job_names(page)) == 400
    page.fill("#jobs input", "shard[9999]")
    assert job_names(page) == ["shard[9999]"]


def test_a_run_that_has_only_just_begun_has_a_page(show, tmp_path):
    page = show(Story(tmp_path, "a"))
    assert (page.inner_text("h1"), job_names(page)) == ("0 of 1 job passed so far", ["a"])
