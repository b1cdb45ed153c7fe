"""Reading JSON and YAML written by people: in any common encoding, and with clear errors."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import FsdpFixError

_MOST_JSON_BYTES = 16 * 2**20  # a config with 21,843 labels has under 2 MiB
_MOST_YAML_BYTES = 2**18  # a whole verl config has under 64 KiB
_MOST_VALUES = 10**6  # YAML's aliases can make a small file stand for a huge one


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object. Comments and trailing commas are allowed."""
    return _mapping(path, _parse_json(path, _read_text(path, _MOST_JSON_BYTES)))


def read_yaml_or_json(path: Path) -> dict[str, Any]:
    """A mapping from a YAML or JSON file. JSON is also recognised by its first characters, since it
    may have any file name, and a YAML parser would refuse its tabs and comments."""
    text = _read_text(path, _MOST_YAML_BYTES)
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*(/|\{\s*["/])', text)
    return _mapping(path, _parse_json(path, text) if is_json else _parse_yaml(path, text))


def entries(value: Any) -> Iterator[tuple[str, Any]]:
    """Every (key, value) at any depth. An item of a list comes under the list's key."""
    stack = [("", value)]
    while stack:
        key, value = stack.pop()
        yield key, value
        if isinstance(value, dict):
            stack += [(str(inner), each) for inner, each in value.items()]
        elif isinstance(value, list | tuple):
            stack += [(key, each) for each in value]


def _read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FsdpFixError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limit:
        raise FsdpFixError(f"{path} is over the limit of {limit // 1024:,} KiB for such a config.")
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if "\0" in text:
        raise FsdpFixError(f"{path} is not a text file. Save it as UTF-8.")
    return text


def _parse_json(path: Path, text: str) -> Any:
    import rapidjson

    try:
        return rapidjson.loads(
            text, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
        )
    except (RecursionError, ValueError) as error:
        problem = f": {error}"
        if found := re.match(r"Parse error at offset (\d+): (.*)", str(error)):
            data, offset = text.encode(), int(found[1])
            line, rest = data.count(b"\n", 0, offset) + 1, data[offset:].decode(errors="replace")
            problem = f" at line {line}, where it has {rest[:12]!r}: {found[2]}"
            problem += " Start a comment with //." * rest.startswith("#")
        raise FsdpFixError(f"{path} is not valid JSON{problem}") from error


def _parse_yaml(path: Path, text: str) -> Any:
    import yaml

    # YAML treats a no-break space or an undecodable byte as a letter. In the indentation, one would
    # silently move a setting to another section.
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.match("[^#'\"]*([\xa0\ufffd])", line):
            what = "a no-break space" if found[1] == "\xa0" else "a byte that is not UTF-8"
            raise FsdpFixError(f"{path} has {what} at line {number}. Retype it, and save as UTF-8.")
    try:
        documents = [each for each in yaml.safe_load_all(text) if each is not None]
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." * ("\\t" in str(error.problem))
        raise FsdpFixError(f"{path} is not valid YAML{where}: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise FsdpFixError(f"{path} is not valid YAML: {error}.") from error
    if not documents:
        raise FsdpFixError(f"{path} is empty.")
    if len(documents) > 1:
        raise FsdpFixError(f"{path} holds {len(documents)} YAML documents. It should hold one.")
    return documents[0]


def _mapping(path: Path, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FsdpFixError(f"{path} holds a {type(value).__name__}, not keys with values.")
    if any(itertools.islice(entries(value), _MOST_VALUES + 1, None)):
        raise FsdpFixError(f"{path} is over the limit of {_MOST_VALUES:,} values.")
    return value
