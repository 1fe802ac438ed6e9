"""Storage for `torch.distributed.checkpoint` without pickles: safetensors files and a JSON index.

Each file is named after its checksum, and the index is replaced last. So a save that fails leaves an earlier
checkpoint in the same folder intact.
"""

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from octavo.core.errors import UsageError
from octavo.core.files import STAGING_PREFIX, atomic_write
from octavo.kernels.runtime.backends import process_rank

VERSION = 1
INDEX = "index.json"
_SHARD = re.compile(r"shard-\d+-([0-9a-f]{32})\.safetensors")


class _UnusedSteps:
    """Implements the steps of PyTorch's storage interface at which this storage has nothing to do."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, *_: Any, **__: Any) -> None: ...

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class Writer(_UnusedSteps, StorageWriter):
    """Writes one safetensors file for each rank, and an index that also holds rank 0's `fields`."""

    def __init__(self, folder: Path, fields: dict[str, Any]) -> None:
        self._folder, self._fields = folder, fields

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Write this rank's chunks into one file."""
        tensors, items, storages = {}, [], set()
        for item in plan.items:
            chunk: Any = planner.resolve_data(item)
            if chunk.numel():
                chunk = chunk.detach().cpu().contiguous()
                storage = chunk.untyped_storage().data_ptr()  # safetensors refuses tied tensors
                key = _key(item.index.fqn, item.index.offset)
                tensors[key] = chunk.clone() if storage in storages else chunk
                storages.add(storage)
                items.append(item)
        self._folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._folder / "shard") as draft:
            save_file(tensors, draft.path)
            name = f"shard-{process_rank()}-{_checksum(draft.path)}.safetensors"
            draft.target = self._folder / name
        return _ready([WriteResult(item.index, 0, name) for item in items])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """On rank 0, replace the index, and then delete the files that it no longer names."""
        files = {
            _key(each.index.fqn, each.index.offset): each.storage_data for rank in results for each in rank
        }
        needed = set(files.values())
        if unseen := sorted(name for name in needed if not (self._folder / name).exists()):
            raise UsageError(
                f"Rank 0 cannot see {unseen[0]} in {self._folder}; give a folder that all share."
            )
        tensors = {
            name: {
                "dtype": str(entry.properties.dtype).removeprefix("torch."),
                "shape": list(entry.size),
                "chunks": [
                    [list(chunk.offsets), list(chunk.sizes), files[_key(name, chunk.offsets)]]
                    for chunk in entry.chunks
                    if chunk.sizes.numel()
                ],
            }
            for name, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }
        index = json.loads(json.dumps({"version": VERSION, **self._fields, "tensors": tensors}))
        text = json.dumps(index | {"sha256": _index_checksum(index)}, sort_keys=True) + "\n"
        with atomic_write(self._folder / INDEX) as draft:
            draft.path.write_text(text)
        for path in self._folder.iterdir():
            is_draft = path.name.startswith(STAGING_PREFIX)  # left behind by a save that was killed
            if is_draft or (_SHARD.fullmatch(path.name) and path.name not in needed):
                with contextlib.suppress(OSError):  # the checkpoint is complete even if this fails
                    (shutil.rmtree if is_draft and path.is_dir() else Path.unlink)(path)


class Reader(_UnusedSteps, StorageReader):
    """Reads what `Writer` wrote. The index is read and verified on construction.

    Attributes:
        fields: The index, which includes the writer's `fields`.
        tensors: The dtype, shape and chunks of each stored tensor.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, dict[str, str]()
        try:
            self.fields = json.loads((folder / INDEX).read_bytes())
            if (version := self.fields["version"]) != VERSION:
                raise UsageError(
                    f"The checkpoint {folder} has format version {version!r} and this Octavo reads "
                    f"{VERSION}; upgrade Octavo."
                )
            if self.fields.pop("sha256") != _index_checksum(self.fields):
                raise self._damaged(f"the checksum of {INDEX} does not match")
            self.tensors = {
                name: self._described(name, **each) for name, each in self.fields["tensors"].items()
            }
        except UsageError:
            raise
        except OSError as error:
            raise UsageError(
                f"Cannot read {folder / INDEX}: {error.strerror}; give a folder that save_checkpoint wrote."
            ) from error
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(f"{INDEX} is cut short, or not Octavo's") from error

    def _described(self, name: str, dtype: str, shape: list[int], chunks: list[Any]) -> TensorStorageMetadata:
        """Validate one tensor's entry in the index, note its files, and return its metadata."""
        names_shards = all(_SHARD.fullmatch(file) for _, _, file in chunks)
        if not isinstance(getattr(torch, dtype), torch.dtype) or not names_shards:
            raise ValueError(name)
        self._files |= {_key(name, offsets): file for offsets, _, file in chunks}
        boxes = [ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes, _ in chunks]
        return TensorStorageMetadata(TensorProperties(getattr(torch, dtype)), torch.Size(shape), boxes)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return Metadata(dict(self.tensors))

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Verify the checksum of each file that this rank needs, and copy the requested slices from it."""
        keys = [_key(item.storage_index.fqn, item.storage_index.offset) for item in plan.items]
        for name in sorted({self._files[key] for key in keys}):
            try:
                if _checksum(self._folder / name) not in name:
                    raise self._damaged(f"the checksum of {name} does not match")
                with safe_open(self._folder / name, framework="pt") as file:
                    for key, item in zip(keys, plan.items, strict=True):
                        if self._files[key] == name:
                            _read_slice(file.get_tensor(key), item, planner)
            except (OSError, SafetensorError) as error:
                raise self._damaged(f"{name} is missing or unreadable") from error
        return _ready(None)

    def _damaged(self, how: str) -> UsageError:
        return UsageError(f"The checkpoint {self._folder} is damaged: {how}. Restore a copy.")


def _read_slice(chunk: Tensor, item: Any, planner: LoadPlanner) -> None:
    for axis, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        chunk = chunk.narrow(axis, start, length)
    planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(chunk))


def _key(name: str, offsets: Any) -> str:
    """Return the name, within a safetensors file, of the chunk of `name` that starts at `offsets`."""
    return f"{name}@{','.join(map(str, offsets or ()))}"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _index_checksum(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


def _ready(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
