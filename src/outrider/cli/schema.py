"""`outrider schema`."""

import json

import click

from outrider.spec.schema import json_schema


@click.command("schema")
def schema() -> None:
    """Print the JSON Schema of a scenario, for editors."""
    click.echo(json.dumps(json_schema(), indent=2))
