"""Arguments and options that several commands share."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem


def _cluster_names(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    from outrider.backends import backend_names
    from outrider.model.errors import InputError
    from outrider.spec import load_config

    try:
        configured = list(load_config().clusters)
    except InputError:
        configured = []
    return [CompletionItem(name) for name in dict.fromkeys(configured + backend_names()) if name.startswith(incomplete)]


run_folder = click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))

cluster = click.option(
    "--cluster", metavar="NAME", shell_complete=_cluster_names, help="A configured cluster, or a bare back end."
)

patterns = click.option(
    "-k",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Only jobs whose name holds this text or matches this glob.",
)

overrides = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override a key of the scenario, or of every job."
)

detach = click.option("--detach", is_flag=True, help="Return at once, and leave the run going in the background.")
