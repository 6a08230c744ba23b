"""`outrider import`."""

from pathlib import Path

import click

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.group("import")
def import_() -> None:
    """Turn another tool's files into a scenario."""


@import_.command()
@click.argument("scenario", type=click.Path(path_type=Path))
@click.option("--tests-dir", type=_FOLDER, help="The folder of the test files that the scenario names.")
@click.option("--system-config", type=click.Path(path_type=Path), help="The system file, which becomes a cluster.")
@click.option("--hook-dir", type=_FOLDER, help="The folder of hooks.  [default: conf/hook]")
def cloudai(scenario: Path, tests_dir: Path | None, system_config: Path | None, hook_dir: Path | None) -> None:
    """Print a scenario for one of NVIDIA cloudai's.

    What cannot be carried over is named on standard error.
    """
    from outrider.spec.cloudai import convert

    imported = convert(scenario, tests_dir=tests_dir, system_config=system_config, hook_dir=hook_dir)
    for note in imported.notes:
        click.echo(f"outrider: {note}", err=True)
    click.echo(imported.text.encode(), nl=False)  # TOML is UTF-8 in every locale
