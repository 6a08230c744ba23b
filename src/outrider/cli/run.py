"""`outrider run`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outrider.cli import options
from outrider.model.places import resolved

if TYPE_CHECKING:
    from outrider.spec import Loaded

_COMMAND = "outrider.command"


class _CommandAfterDashes(click.Command):
    """click drops the `--`, and with it the difference between a scenario and a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta[_COMMAND] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "SCENARIO", "|", "--", "COMMAND..."]


@click.command(cls=_CommandAfterDashes)
@click.argument("scenario", required=False, type=click.Path(path_type=Path))
@options.cluster
@click.option(
    "--out", metavar="DIR", type=click.Path(path_type=Path), help="The run folder. An unfinished run resumes."
)
@click.option("-j", "--max-parallel", metavar="N", type=click.IntRange(min=1), help="At most N jobs at once.")
@options.patterns
@options.overrides
@click.option("--dry-run", is_flag=True, help="Show what would be submitted, and contact no cluster.")
@options.detach
@click.option("--nodes", metavar="N", type=int, help="The same as --set nodes=N, and likewise for those below.")
@click.option("--gpus", metavar="N", type=int)
@click.option("--cpus", metavar="N", type=int)
@click.option("--memory", metavar="SIZE")
@click.option("--tasks", metavar="N", type=int)
@click.option("--image", metavar="IMAGE")
@click.option("--time-limit", metavar="DURATION")
@click.option("--retries", metavar="N", type=int)
@click.option("--pool", metavar="NAME")
@click.pass_context
def run(
    ctx: click.Context,
    /,
    scenario: Path | None,
    cluster: str | None,
    out: Path | None,
    patterns: tuple[str, ...],
    overrides: tuple[str, ...],
    dry_run: bool,
    detach: bool,
    **keys: Any,
) -> None:
    """Run the jobs of SCENARIO, or one COMMAND with its output streamed."""
    from outrider import spec
    from outrider.runner.clusters import list_nodes

    command = ctx.meta.get(_COMMAND)
    if bool(scenario) == bool(command):
        raise click.UsageError("give either a scenario file or, after --, a command")
    settings: dict[str, Any] = {
        "cluster": cluster,
        "overrides": [*overrides, *(f"{key}={value}" for key, value in keys.items() if value is not None)],
        "patterns": patterns,
        "list_nodes": None if dry_run else list_nodes,
        "detached": detach,
    }
    if scenario:
        loaded = spec.load(scenario, **settings)
    else:
        document = {"name": "command", "jobs": {"command": {"command": command}}}
        loaded = spec.load_tables(document, folder=resolved(), **settings)
    if dry_run:
        _show(loaded, out)
    else:
        ctx.exit(_start(loaded, out, detach=detach, stream=not scenario and len(loaded.plan.jobs) == 1))


def _show(loaded: Loaded, out: Path | None) -> None:
    from outrider.runner import clusters, opening

    plan, run_id = loaded.plan, opening.new_run_id()
    folder = resolved(out) if out else opening.default_folder(plan, run_id)
    for text in clusters.describe(plan, {**os.environ, **loaded.secrets}, folder, run_id):
        click.echo(text.rstrip("\n"))
    click.echo(f"Dry run of {len(plan.jobs):,} job{'s' * (len(plan.jobs) != 1)}: nothing was submitted.", err=True)


def _start(loaded: Loaded, out: Path | None, *, detach: bool, stream: bool) -> int:
    from outrider.cli.foreground import conclude, drive
    from outrider.journal import OwnedError
    from outrider.runner import opening
    from outrider.runner.outside import wait_for_owner

    while True:
        try:
            tenure = opening.begin(loaded, out, detached=detach)
        except OwnedError as error:
            assert out, "a new folder has no owner"
            click.echo(f"outrider: {error}" + ("" if detach else "; waiting for it"), err=True)
            if detach:
                return 0
            if (state := wait_for_owner(out.resolve())).exit_code is not None:
                return conclude(state, out.resolve())
        else:
            if tenure.state.exit_code is not None:
                click.echo("outrider: this run is already over; `outrider rerun` repeats what did not pass", err=True)
            return drive(tenure, detach=detach, stream=stream)
