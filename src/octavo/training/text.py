"""Reads text files and JSON Lines as documents, each a series of short pieces, so no file is held whole."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from octavo.core.errors import UsageError, reason
from octavo.core.files import open_text

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_JSON_CHARACTERS = 8_000_000
MAX_JSON_DEPTH = 64
PIECE_CHARACTERS = 2**16

Document = Iterable[str]

_THROUGH_LAST_WORD = re.compile(r".*\S(?= )", re.DOTALL)


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in JSON_LINES_SUFFIXES


def python_reference() -> Iterator[Document]:
    """Returns the text behind Python's `help("if")` and its other topics, which every installation has."""
    from pydoc_data.topics import topics

    return (_pieces(io.StringIO(topic)) for topic in topics.values())


def read_documents(path: Path) -> Iterator[Document]:
    """Returns one document for a text file, or one for each line of JSON Lines."""
    if is_json_lines(path):
        return (_pieces(io.StringIO(text)) for text in _json_texts(path) if text)
    return iter([_whole_words(read_chunks(path))])


def read_chunks(path: Path, *, by_line: bool = False) -> Iterator[str]:
    """Yields a data file's text in short chunks, or line by line. Raises UsageError if it is not text."""
    try:
        with open_text(path) as file:
            while text := file.readline(MAX_JSON_CHARACTERS + 1) if by_line else file.read(PIECE_CHARACTERS):
                if "\0" in text:
                    raise UsageError(
                        f"The data file {path} is binary (it holds a NUL); give text or JSON Lines."
                    )
                yield text
    except UnicodeError as error:
        raise UsageError(
            f"The data file {path} is binary, or text in an encoding other than UTF-8 and UTF-16; "
            "give text saved as UTF-8."
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot read the data file {path}: {reason(error)}.") from error


def _pieces(file: TextIO) -> Iterator[str]:
    return _whole_words(iter(lambda: file.read(PIECE_CHARACTERS), ""))


def _whole_words(chunks: Iterator[str]) -> Iterator[str]:
    """Moves each cut between chunks to just before a space, where tokenizers split anyway."""
    pending = next(chunks, "")
    for chunk in chunks:
        words = _THROUGH_LAST_WORD.match(pending)
        cut = words.end() if words and len(pending) - words.end() < PIECE_CHARACTERS else len(pending)
        yield pending[:cut]
        pending = pending[cut:] + chunk
    if pending:
        yield pending


def _json_texts(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_chunks(path, by_line=True), start=1):
        where = f"Line {number} of {path}"
        if len(line.removesuffix("\n")) > MAX_JSON_CHARACTERS:
            raise UsageError(f"{where} is longer than {MAX_JSON_CHARACTERS:,} characters; split its text.")
        # Files that were joined end to end keep a byte-order mark at each seam.
        if line := line.removeprefix("\ufeff").rstrip():
            yield _text_field(line, where)


def _text_field(line: str, where: str) -> str:
    """Returns the "text" of one line of JSON. `where` names the line in errors."""
    too_deep = f'{where} nests deeper than {MAX_JSON_DEPTH} levels; keep only its "text" field.'
    try:
        record = json.loads(line, parse_int=float)  # int() refuses very long numbers
    except RecursionError:
        raise UsageError(too_deep) from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{where} is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); "
            'each line must be one object such as {"text": "..."}.'
        ) from error
    if _nests_too_deep(record):
        raise UsageError(too_deep)
    text = record.get("text") if isinstance(record, dict) else None
    if not isinstance(text, str):
        fields = (
            ", ".join(name[:30] for name in itertools.islice(record, 8)) if isinstance(record, dict) else ""
        )
        listing = f" (its fields: {fields})" if fields else ""
        raise UsageError(f'{where} is not an object with a string in "text"{listing}.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{where} holds half of a surrogate pair, {text[error.start]!a}; remove it."
        ) from error
    return text


def _nests_too_deep(record: object) -> bool:
    level = [record]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
