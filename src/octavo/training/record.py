"""`run.json`: what a run was started with."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from octavo.core.errors import UsageError
from octavo.core.recipe import Recipe
from octavo.training.errors import reason
from octavo.training.options import Options

VERSION = 1


@dataclass(frozen=True)
class Record:
    options: Options
    recipe: Recipe
    tokens_sha256: str

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this run, the expanded recipe included."""
        return {**self.options.fixed(), **self._beside_options()}

    def to_json(self) -> str:
        fields = {"version": VERSION, "options": asdict(self.options), **self._beside_options()}
        return json.dumps(fields, indent=2) + "\n"

    def _beside_options(self) -> dict[str, Any]:
        return {"recipe": json.loads(self.recipe.to_json()), "tokens_sha256": self.tokens_sha256}


def read_record(path: Path) -> Record:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["version"]) == VERSION:
            recipe = Recipe.from_json(json.dumps(fields["recipe"]))
            return Record(Options(**fields["options"]), recipe, fields["tokens_sha256"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UsageError(
            f"{path} is damaged or not Octavo's ({type(error).__name__}: {reason(error)}); "
            "restore a copy, or start a new run in another --out."
        ) from error
    raise UsageError(
        f"{path} has format version {version!r} and this Octavo reads {VERSION}; upgrade Octavo."
    )
