"""`outrider explain`: the verdict on any log, with no run behind it."""

import io
import json
import sys
from collections.abc import Sequence
from typing import cast

import click

from outrider.diagnosis import blocks
from outrider.diagnosis.logs import examine
from outrider.model.errors import EXIT_BAD_INPUT, InputError
from outrider.model.plan import Rule
from outrider.model.records import Judgement
from outrider.spec import load_config

_STDIN = "-"
_COLOURS = {"user": "red", "infra": "yellow", "unclear": "magenta", "preempted": "cyan"}


@click.command()
@click.argument("logs", nargs=-1, metavar="[LOG]...")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each log.")
def explain(logs: tuple[str, ...], as_json: bool) -> int:
    """Say whose fault a failure was, from its log.

    Each LOG is a file, plain or gzip. With none, or for -, standard input is read.
    The exit status is 0 whatever the verdict, and 2 if a log cannot be read.
    """
    if not logs and sys.stdin.isatty():
        raise InputError("explain needs a log: name a file, or pipe one in")
    rules = load_config().rules
    status = 0
    for name in logs or (_STDIN,):
        try:
            judgement = _judge(name, rules)
        except OSError as error:
            advice = (
                "; name the logs in it, such as jobs/*/*/output.log" if isinstance(error, IsADirectoryError) else ""
            )
            click.echo(f"outrider: cannot read {name}: {error.strerror or error}{advice}", err=True)
            status = EXIT_BAD_INPUT
        else:
            click.echo(_as_json(name, judgement) if as_json else _as_text(name, judgement))
    return status


def _judge(name: str, rules: Sequence[Rule]) -> Judgement:
    with click.open_file(name, "rb") as stream:
        return examine(blocks.of_stream(cast(io.BufferedIOBase, stream)), rules).judgement


def _as_json(name: str, judgement: Judgement) -> str:
    fields = ("verdict", "cause", "explanation", "evidence", "line")
    return json.dumps({"log": name} | {field: getattr(judgement, field) for field in fields})


def _as_text(name: str, judgement: Judgement) -> str:
    verdict = click.style(judgement.verdict, fg=_COLOURS[judgement.verdict or "user"], bold=True)
    title = "standard input" if name == _STDIN else click.format_filename(name)
    text = f"{title}: {verdict} ({judgement.cause})\n  {judgement.explanation}"
    return f"{text}\n  line {judgement.line}: {judgement.evidence}" if judgement.line else text
