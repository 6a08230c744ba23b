"""Each part takes a `Bench` and returns Markdown."""
