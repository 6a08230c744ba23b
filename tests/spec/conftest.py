import pytest

from outrider import spec
from outrider.model.errors import InputError
from tests.support import write_scenario


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plan(tmp_path):
    return lambda text, **options: spec.load(write_scenario(tmp_path, text), **options).plan


@pytest.fixture
def jobs(plan):
    return lambda text, **options: {job.name: job for job in plan(text, **options).jobs}


@pytest.fixture
def refusal(plan, tmp_path):
    """The message that a scenario is refused with, less the name of its folder."""

    def refuse(text, **options):
        with pytest.raises(InputError) as caught:
            plan(text, **options)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refuse
