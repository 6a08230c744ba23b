"""The `outrider` command."""


def main() -> None:
    try:
        import outrider.cli

        outrider.cli.main()
    except KeyboardInterrupt:  # before the command line has loaded, and can answer for itself
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
