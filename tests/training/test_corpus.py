import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from octavo.core.errors import UsageError
from octavo.training.builtin import BuiltIn
from octavo.training.corpus import Corpus, load_corpus
from octavo.training.model import SIZES
from octavo.training.options import Options

OPTIONS = Options(batch_size=4, seq_len=8)
COUNTING = Corpus(np.arange(1000, dtype=np.uint16), np.arange(1000, 1100, dtype=np.uint16))


def load(tmp_path, files, seq_len=8, max_bytes=2**30):
    for name, text in files.items():
        if text is not None:
            (tmp_path / name).write_bytes(text.encode())
    paths = [str(tmp_path / name) for name in files]
    return load_corpus(paths, BuiltIn(SIZES["tiny"]), seq_len=seq_len, max_bytes=max_bytes)


def drawn(options, step):
    return torch.cat(list(COUNTING.training_batches(options, step)))


def test_the_last_tenth_of_each_file_is_held_out(tmp_path):
    corpus = load(tmp_path, {"a.txt": "a" * 90 + "A" * 9 + "\n", "b.txt": "b" * 18 + "B"})
    assert corpus.training.tobytes() == b"a" * 90 + b"b" * 18
    assert corpus.validation.tobytes() == b"A" * 9 + b"\nB\n"


def test_json_documents_are_separated_by_one_newline(tmp_path):
    corpus = load(tmp_path, {"a.jsonl": '{"text": "first one"}\n{"text": "second one\\n"}\n'})
    assert corpus.training.tobytes() + corpus.validation.tobytes() == b"first one\nsecond one\n"


def test_batches_depend_on_seed_and_step_alone():
    fifth = drawn(OPTIONS, 5)
    assert not torch.equal(drawn(OPTIONS, 6), fifth)
    assert not torch.equal(drawn(replace(OPTIONS, seed=1), 5), fifth)
    assert torch.equal(drawn(replace(OPTIONS, steps=7), 5), fifth)
    assert torch.equal(drawn(replace(OPTIONS, batch_size=2, accumulate=2), 5), fifth)


def test_batches_reach_all_of_the_training_text_and_nothing_else():
    windows = drawn(replace(OPTIONS, batch_size=20_000), 1)
    assert windows.unique().tolist() == list(range(1000))
    assert (windows.diff() == 1).all()


def test_validation_predicts_each_token_once_whatever_the_seed():
    for seed in (0, 1):
        windows = torch.cat(list(COUNTING.validation_batches(replace(OPTIONS, seed=seed), max_tokens=1000)))
        assert windows[:, 1:].flatten().tolist() == list(range(1001, 1097))


def test_a_capped_validation_spreads_over_the_held_out_text():
    [windows] = COUNTING.validation_batches(OPTIONS, max_tokens=24)
    assert windows[:, 0].tolist() == [1000, 1032, 1064]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": None}, r"Cannot read the data file .*a\.txt"),
        ({".": None}, "Cannot read the data file"),
        ({"a.txt": "words " * 50, "b.txt": ""}, r"b\.txt is empty"),
        ({"a.txt": "\ufeff" + " \n" * 50}, "is empty"),
        ({"a.jsonl": '\n{"text": ""}\n'}, "is empty"),
        ({"a.txt": "short"}, "too short"),
    ],
)
def test_files_without_enough_text_are_refused(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, files)


def test_the_shortest_accepted_text_fills_one_window(tmp_path):
    corpus = load(tmp_path, {"a.txt": "x" * 99}, seq_len=89)
    assert next(corpus.training_batches(replace(OPTIONS, seq_len=89), 1)).shape == (4, 90)
    with pytest.raises(UsageError, match="too short"):
        load(tmp_path, {"a.txt": "x" * 99}, seq_len=90)


@pytest.mark.parametrize("files", [{"a.txt": "x" * 5000}, {"a.jsonl": '{"text": "abcdefghi"}\n' * 500}])
def test_tokens_beyond_the_free_memory_are_refused(tmp_path, files):
    with pytest.raises(UsageError, match="do not fit"):
        load(tmp_path, files, max_bytes=1000)


def test_memory_grows_by_little_more_than_the_tokens(tmp_path):
    size = 20_000_000
    (tmp_path / "a.txt").write_bytes(b"one line. " * (size // 10))
    tracemalloc.start()
    try:
        load(tmp_path, {"a.txt": None})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < peak < 1.25 * size
