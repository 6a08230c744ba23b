"""Commands that take another command after `--`."""

import click

_COMMAND = "outrider.command"
_ADVICE = "A command to run goes after --"


class CommandAfterDashes(click.Command):
    """click drops the `--`, and with it the difference between our own words and the command's."""

    allow_extra_args = True  # to refuse them with advice

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta[_COMMAND] = args[: args.index("--")], args[args.index("--") + 1 :]
        first = args[0] if args else "-"
        try:
            extra = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if _COMMAND in ctx.meta or first.startswith("-") or first.endswith(".toml"):
                raise
            raise click.UsageError(f"{error.format_message()}\n{_ADVICE}, with its own options.", ctx) from None
        if extra and not ctx.resilient_parsing:
            ctx.fail(f"`{extra[0]}` is one argument too many. {_ADVICE}.")
        return extra

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def command_of(ctx: click.Context) -> list[str]:
    command: list[str] = ctx.meta.get(_COMMAND, [])
    return command
