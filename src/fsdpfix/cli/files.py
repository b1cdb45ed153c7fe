"""Reading JSON and YAML as people save them."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import FsdpFixError

MOST_JSON_BYTES = 16 * 2**20  # a config with 21,843 labels has under 2 MiB
MOST_YAML_BYTES = 2**18  # a whole verl config has under 64 KiB
_MOST_VALUES = 10**6  # YAML's aliases can make a small file stand for a huge one

# A string, to be kept; or a comment or a trailing comma, to be blanked.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object. Comments and trailing commas are allowed."""
    return _table(path, _parse_json(path, _read_text(path, MOST_JSON_BYTES)))


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML or JSON mapping, whatever the file is called."""
    import yaml

    text = _read_text(path, MOST_YAML_BYTES)
    if _blank(_COMMENT, text).lstrip().startswith("{"):
        try:
            return _table(path, _parse_json(path, text))
        except FsdpFixError:
            if path.suffix.lower() == ".json":
                raise
    try:
        documents = [each for each in yaml.safe_load_all(text) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." * ("\\t" in str(error.problem))
        raise FsdpFixError(f"{path} is not valid YAML{line}: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise FsdpFixError(f"{path} is not valid YAML: {error}.") from error
    if not documents:
        raise FsdpFixError(f"{path} is empty.")
    if len(documents) > 1:
        raise FsdpFixError(f"{path} holds {len(documents)} YAML documents. It should hold one.")
    return _table(path, documents[0])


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
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # as Windows saves an accent in a comment
    if "\0" in text:
        raise FsdpFixError(f"{path} is not a text file. Save it as UTF-8.")
    # Text that was pasted from a web page brings no-break spaces and a code fence along.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return re.sub(r"^```\w*$", "", text, flags=re.MULTILINE)


def _blank(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: match[1] or "\n" * match[0].count("\n") or " ", text)


def _parse_json(path: Path, text: str) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            return json.loads(_blank(_COMMA, _blank(_COMMENT, text)))
    except json.JSONDecodeError as error:
        raise FsdpFixError(
            f"{path} is not valid JSON at line {error.lineno}: {error.msg}."
        ) from error
    except (RecursionError, ValueError) as error:
        raise FsdpFixError(f"{path} is not valid JSON: {error}.") from error


def _table(path: Path, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FsdpFixError(f"{path} holds a {type(value).__name__}, not keys with values.")
    for count, _ in enumerate(entries(value)):
        if count > _MOST_VALUES:
            raise FsdpFixError(f"{path} is over the limit of {_MOST_VALUES:,} values.")
    return value
