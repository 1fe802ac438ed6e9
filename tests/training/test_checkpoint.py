import pytest
import torch
from safetensors.torch import save_file

from octavo.core.errors import UsageError
from octavo.training import checkpoint
from octavo.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint

TENSORS = {
    "matrix": torch.arange(6.0).reshape(2, 3).t(),
    "half": torch.ones(3, dtype=torch.bfloat16),
    "count": torch.tensor(7),
    "none": torch.empty(0),
}


@pytest.fixture
def path(tmp_path):
    write_checkpoint(Checkpoint(3, {"seed": 1}, TENSORS), tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_a_checkpoint_reads_back(path):
    loaded = read_checkpoint(path)
    assert (loaded.step, loaded.run) == (3, {"seed": 1})
    torch.testing.assert_close(loaded.tensors, TENSORS, rtol=0, atol=0)


def test_a_flipped_bit_in_any_byte_is_detected(path):
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(UsageError, match=r"damaged|format version"):
            read_checkpoint(path)


def test_a_cut_at_any_length_is_detected(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match="damaged"):
            read_checkpoint(path)


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_other_files_of_tensors_are_refused(path, save):
    save({"weight": torch.ones(2)}, path)
    with pytest.raises(UsageError, match="damaged"):
        read_checkpoint(path)


def test_a_later_format_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "VERSION", 2)
        write_checkpoint(Checkpoint(3, {}, TENSORS), path)
    with pytest.raises(UsageError, match=r"version 2 .* upgrade"):
        read_checkpoint(path)
