import os

import pytest

from octavo.core import files
from octavo.core.files import atomic_write, open_text


def write_folder(target, text, **options):
    with atomic_write(target, **options) as draft:
        draft.path.mkdir()
        (draft.path / "file").write_text(text)


def refuse(_):
    raise LookupError


def test_a_file_never_replaces_a_folder(tmp_path):
    write_folder(tmp_path / "mine", "old")
    with pytest.raises(IsADirectoryError), atomic_write(tmp_path / "mine") as draft:
        draft.path.write_text("new")
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "file"]


@pytest.mark.parametrize("exchange", [True, False])
def test_a_folder_is_replaced_whole_unless_the_check_refuses(tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    for text in ("first", "second"):
        write_folder(tmp_path / "out", text)
    with pytest.raises(LookupError):
        write_folder(tmp_path / "out", "third", check=refuse)
    assert (tmp_path / "out/file").read_text() == "second"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_folder_that_a_kill_left_aside_comes_back(tmp_path):
    (tmp_path / "staging").mkdir()
    write_folder(tmp_path / "staging/previous", "old")
    with pytest.raises(LookupError):
        write_folder(tmp_path / "out", "new", staging=tmp_path / "staging", check=refuse)
    assert (tmp_path / "out/file").read_text() == "old"


def test_a_private_draft_gets_the_mode_of_any_new_file(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "ours") as draft:
        draft.path.touch(0o600)
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["", "a", "é", "déjà vu\n"])
def test_short_text_is_read_from_a_pipe_in_any_unicode_encoding(tmp_path, text, encoding):
    read_end, write_end = os.pipe()
    os.write(write_end, text.encode(encoding))
    os.close(write_end)
    with os.fdopen(read_end), open_text(tmp_path / f"/dev/fd/{read_end}") as file:
        assert file.read() == text
