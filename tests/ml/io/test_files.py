import os

import pytest

from pumice.ml.io.files import atomic_write


def write(path, content=b"new"):
    with atomic_write(path) as file:
        file.write(content)


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    return path


def test_content_changes_only_when_the_block_ends(old):
    with atomic_write(str(old)) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert old.read_bytes() == b"new"
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("name", ["file", "absent"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_interrupted_write_leaves_the_folder_as_it_was(old, name, error):
    with pytest.raises(error), atomic_write(old.with_name(name)) as file:
        file.write(b"half")
        raise error
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o755])
def test_existing_file_keeps_its_permissions(old, mode):
    old.chmod(mode)
    before = old.stat().st_mode  # Windows keeps only some of the bits.
    write(old)
    assert old.stat().st_mode == before


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_new_file_honours_the_umask(tmp_path, umask):
    previous = os.umask(umask)
    try:
        write(tmp_path / "file")
        (tmp_path / "plain").write_bytes(b"")
    finally:
        os.umask(previous)
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("name", ["file", "absent"])
def test_symlink_is_followed(old, name):
    link = old.with_name("link")
    link.symlink_to(name)
    write(link)
    assert link.is_symlink()
    assert old.with_name(name).read_bytes() == b"new"


def test_longest_name_works(tmp_path):
    path = tmp_path / ("x" * (os.pathconf(tmp_path, "PC_NAME_MAX") if os.name == "posix" else 255))
    write(path)
    assert path.read_bytes() == b"new"


def test_pipe_is_written_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_device_is_written_and_not_replaced(monkeypatch):
    monkeypatch.setattr(os, "replace", lambda *paths: pytest.fail(f"it renames {paths}"))
    write(os.devnull)
    with open(os.devnull, "rb") as device:
        assert device.read() == b""


def test_read_only_file_is_refused(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # chmod would not stop root
    with pytest.raises(PermissionError):
        write(old)
    assert old.read_bytes() == b"old"


def test_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError if os.name == "posix" else PermissionError):
        write(tmp_path)


def test_error_names_the_destination_and_not_the_temporary_file(tmp_path):
    path = tmp_path / "absent" / "file"
    with pytest.raises(FileNotFoundError) as caught:
        write(path)
    assert caught.value.filename == str(path)
