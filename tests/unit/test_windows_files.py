"""Writing files where one that is being read cannot be replaced."""

from pathlib import Path
from types import SimpleNamespace

from hf_sentinel import files


def test_a_replacement_waits_for_a_reader(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], Path.replace

    def once_it_is_closed(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "replace", once_it_is_closed)
    files.write_atomically(tmp_path / "note", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]
