"""Reading the user's files, however their editor saved them."""

import codecs
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider.spec.messages import Place, closest, quoted

MAX_FILE_BYTES = 16 * 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_ADVICE = {
    "^```": "remove the Markdown fence",
    "[“”‘’]": "use straight quotes",
    "[\xa0\u200b\ufeff]": "it holds an invisible character, such as a no-break space",
    r'"[^"]*\\[^"\\btnfr]': "to keep a backslash, put the string in 'single quotes'",
    r"^\s*[\w-]+:(\s|$)": "a scenario is TOML, so write key = value",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true or false in lower case",
    r"""^[^=]*=\s*(?!true\b|false\b)[\w/.~][^"']*$""": "put text in quotes",
    r"=\s*\{[^}]*$": "an inline table must end on the line where it starts",
}


class Spelt(float):
    """A number that remembers how it was written, so that as text `3.10` does not become `3.1`."""

    def __init__(self, written: str) -> None:
        self._written = written.replace("_", "")

    def __str__(self) -> str:
        return self._written


def place_of(path: Path) -> Place:
    """Relative paths start at the file's folder; for a pipe, at the working directory."""
    return Place(str(path), path.absolute().parent.resolve() if path.is_file() else Path.cwd())


def read_text(path: Path, place: Place, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text, with Unix line ends and no byte-order mark."""
    subject = "it" if place.source == str(path) else quoted(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise place.error(f"cannot read {subject}: {error.strerror}{_files_meant(path)}") from None
    if len(data) > limit:
        raise place.error(f"{subject} is larger than the limit of {limit // 2**20} MiB")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise place.error(f"line {line} of {subject} is not valid {error.encoding}; save the file as UTF-8") from None
    if "\0" in text:
        raise place.error(f"{subject} is not a text file")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _files_meant(path: Path) -> str:
    """For a folder, the TOML files in it; for a name that is missing, the closest one beside it."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            meant = sorted(map(str, path.glob("*.toml")))
        else:
            guess = closest(path.name, (each.name for each in path.parent.glob(f"*{path.suffix or '.toml'}")))
            meant = [str(path.parent / guess)] if guess and guess != path.name else []
        if meant:
            return f"; did you mean {' or '.join(map(quoted, meant[:3]))}?"
    return ""


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: a file starts with an ASCII character, and half of that is zero.
    if data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if data[:1] == b"\0" else "utf-8"


def read_toml(path: Path, parse_float: type[float] = float) -> dict[str, Any]:
    place = place_of(path)
    text = read_text(path, place)
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        if text.startswith("#!") or path.suffix in (".sh", ".sbatch", ".slurm", ".py"):
            raise place.error(
                "this is a program, not a scenario; run it as a command after --, or name it in a job's `script`"
            ) from None
        raise place.error(_syntax_complaint(str(error), text)) from None
    except (RecursionError, ValueError):
        raise place.error("not valid TOML: a value is nested too deeply, or a number is too long") from None


def _syntax_complaint(message: str, text: str) -> str:
    found = re.fullmatch(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", message, re.DOTALL)
    if not found:
        return f"not valid TOML: {message}"
    lines = text.split("\n")
    number = int(found[2] or text.rstrip().count("\n") + 1)
    line = lines[number - 1][:1000]
    if found[1].startswith(("Cannot", "Duplicate")):
        advice = "; a key or a table may be given only once"
    else:
        advice = next((f"; {fix}" for sign, fix in _LINE_ADVICE.items() if re.search(sign, line)), "")
    return f"line {number}: not valid TOML ({found[1][:200]}): {quoted(line.strip())}{advice}"
