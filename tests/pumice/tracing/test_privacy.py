"""A trace names none of the user's folders, and a restarted app keeps its last trace."""

import contextlib
import os

import pytest

import pumice as pm
from pumice.engine.traces import privacy
from pumice.engine.traces.archive import ArchiveReader, ArchiveWriter
from pumice.tracing import environment

pytestmark = pytest.mark.host

APP = """\
import sys
sys.path.append({library!r})
import pumice as pm
from acme.layers import double
from tools.more import triple
with pm.trace("t.pmtrace"):
    y = triple(double(pm.matrix([1.0]))) + len({weights!r})
    open({weights!r})
"""


def test_no_file_made_from_a_trace_names_the_home_folder(tmp_path, python):
    home = tmp_path / "people" / "zoe quill"
    files = {
        "lib/acme/__init__.py": "",
        "lib/acme/layers.py": "def double(x):\n    return x * 2\n",
        "app/tools/more.py": "def triple(x):\n    return x * 3\n",
        "app/main.py": APP.format(library=str(home / "lib"), weights=str(home / "models" / "net.onnx")),
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    assert "FileNotFoundError" in python(home / "app" / "main.py", HOME=str(home), **caches()).stderr
    trace = pm.Trace.load(tmp_path / "t.pmtrace")
    assert [(one.source.file, one.source.line) for one in trace] == [
        ("acme/layers.py", 2),
        ("tools/more.py", 2),
        ("main.py", 7),
    ]
    assert trace[2].source.text.endswith("+ len('~/models/net.onnx')")
    shown = str(trace.show())
    assert "layers.py:2" in shown and "No such file or directory: 'net.onnx'" in shown
    made = trace.view(tmp_path / "page.html").files + trace.export(tmp_path / "times.json").files
    for path in (trace.path, *made, *trace.extract(2, tmp_path / "small").files):
        with open(path, "rb") as file:
            content = file.read()
        assert b"quill" not in content and tmp_path.name.encode() not in content, path
    assert b"return x * 2" in (tmp_path / "page.html").read_bytes()


def caches():
    """Keeps a process with another home on this one's driver and compiled kernels."""
    defaults = {"XDG_CACHE_HOME": "~/.cache", "XDG_DATA_HOME": "~/.local/share"}
    return {name: os.environ.get(name) or os.path.expanduser(folder) for name, folder in defaults.items()}


@pytest.mark.parametrize(
    ("file", "path", "wanted"),
    [
        ("/srv/zoe/app.py", "/srv", "app.py"),
        ("/srv/zoe/work/app.py", "/srv/zoe", "work/app.py"),
        ("/home/someone/work/app.py", "/home", "app.py"),
        ("/opt/work/app.py", "/", "app.py"),
        ("<stdin>", "/", "<stdin>"),
    ],
)
def test_a_path_never_starts_above_a_home_folder(monkeypatch, file, path, wanted):
    monkeypatch.setenv("HOME", "/srv/zoe")
    monkeypatch.setattr("sys.path", [path])
    assert privacy.relative_path(file) == wanted


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        (r"No such file: 'C:\\Users\\zoe\\net.onnx'", "No such file: 'net.onnx'"),
        ("index 9 at /mnt/zoe/app/main.py, line 3", "index 9 at main.py, line 3"),
        ("a / b failed in conv/direct/64x8", "a / b failed in conv/direct/64x8"),
    ],
)
def test_a_message_loses_its_folders_and_nothing_else(message, wanted):
    assert privacy.without_folders(message) == wanted


def test_a_page_that_could_not_be_checked_does_not_say_where_the_trace_lies(tmp_path, monkeypatch):
    with pm.trace(tmp_path / "t"):
        pm.matrix([1.0]) + 1
    trace = pm.Trace.load(tmp_path / "t")
    monkeypatch.setattr("pumice.engine.traces.contracts.CONTRACTS", {})
    trace.view(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Not checked" in page and tmp_path.name not in page


def test_a_crashed_apps_trace_outlives_its_restart(tmp_path, python):
    program = "import os, pumice as pm\npm.{}(pm.matrix([1.0])).item()\nos.kill(os.getpid(), 9)"
    for name in ("sin", "cos", "exp"):
        python(program.format(name), PUMICE_TRACE="run.pmtrace")
    traces = {path.name: [one.contract for one in pm.Trace.load(path)] for path in tmp_path.glob("*.pmtrace")}
    assert traces == {"run.pmtrace": ["exp"], "run.previous.pmtrace": ["cos"]}


@pytest.mark.parametrize("workers", [[(11, 12), (13, 14), (15, 16)], [(7, 8)] * 3], ids=["new ids", "the same ids"])
def test_a_restart_loop_keeps_two_runs_with_their_workers_and_spares_other_files(tmp_path, monkeypatch, workers):
    path = tmp_path / "run.pmtrace"
    for name in ("run.2024.pmtrace", "run.previous.1.pmtrace"):
        with open(tmp_path / name, "wb") as file:
            ArchiveWriter(file)
    for run, ids in enumerate(workers):
        found = environment._stamp(path)
        with contextlib.ExitStack() as files:
            for process in (1, *ids):
                monkeypatch.setattr(os, "getpid", lambda process=process: process)
                file, worker = environment._open(path, found)
                ArchiveWriter(files.enter_context(file), worker).add_events(b"%d" % run)
    runs = {one.name: [text for _, text in ArchiveReader(one).events(int)] for one in tmp_path.iterdir()}
    assert runs == {
        "run.2024.pmtrace": [],
        "run.previous.1.pmtrace": [],
        **{f"run{label}.pmtrace": [b"2"] for label in ("", *(f".{one}" for one in workers[2]))},
        **{f"run.previous{label}.pmtrace": [b"1"] for label in ("", *(f".{one}" for one in workers[1]))},
    }


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "real").write_text("an earlier run")
    (path := tmp_path / "run.pmtrace").symlink_to("real")
    file, worker = environment._open(path, environment._stamp(path))
    file.close()
    assert (worker, path.is_symlink(), path.read_text()) == (None, True, "")
    assert (tmp_path / "run.previous.pmtrace").read_text() == "an earlier run"
