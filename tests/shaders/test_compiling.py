"""The compiler, what reflection reads from its output, and the disk cache."""

import struct
import threading

import pytest

from pumice.shaders import cache, kernel, shaderc
from pumice.shaders.reflection import reflect

pytestmark = pytest.mark.host

SOURCE = """#version 460
#include "sizes.glsl"
layout(local_size_x = WIDTH, local_size_y = HEIGHT) in;
struct Divisor { uint value, magic; };
layout(push_constant) uniform Push { uint count; vec2 pair; int steps[2]; Divisor by; } p;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
shared vec4 tile[10];
void main() { tile[p.count] = vec4(x[0]); y[p.by.value] = tile[p.steps[1]].x * p.pair.y; }
"""


@pytest.fixture
def files(monkeypatch, tmp_path):
    """The sources of a kernel named "probe", with an empty cache."""
    files = {"probe.comp": SOURCE, "sizes.glsl": "#define HEIGHT 2\n"}
    monkeypatch.setattr(kernel, "read_source", files.__getitem__)
    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    return files


@pytest.fixture
def compiles(monkeypatch):
    calls, real = [], shaderc.compile_glsl
    monkeypatch.setattr(shaderc, "compile_glsl", lambda *given, **more: calls.append(given) or real(*given, **more))
    return calls


def probe(width=8):
    return kernel.KernelVariant("probe", (("WIDTH", str(width)),)).spirv()


def test_reflection_reads_the_interface_and_packs_by_it(files):
    interface = reflect(probe())
    assert (interface.local_size, interface.shared_bytes) == ((8, 2, 1), 160)
    assert [(one.binding, one.writable) for one in interface.resources] == [(0, False), (1, True)]
    values = {"count": 3, "pair": (0.5, 1.5), "steps": (-1, 2), "by": 7}
    assert interface.pack(values) == struct.pack("<I4x2f2i2I96x", 3, 0.5, 1.5, -1, 2, 7, 0x24924925)
    with pytest.raises(shaderc.ShaderError, match="'pair' has no value"):
        interface.pack({"count": 1})
    with pytest.raises(ValueError, match="'count' cannot hold 4294967296"):
        interface.pack(values | {"count": 2**32})


def test_an_error_names_the_file_and_line(files):
    files["sizes.glsl"] += "nonsense\n;"
    with pytest.raises(shaderc.ShaderError, match=r"sizes\.glsl:[23]"):
        probe()
    with pytest.raises(shaderc.ShaderError, match=r"probe\.comp:2.*no such file"):
        shaderc.compile_glsl("probe.comp", {"probe.comp": SOURCE}, {})


def test_the_cache_is_keyed_by_source_includes_defines_and_compiler(files, compiles, monkeypatch):
    assert probe() == probe() and len(compiles) == 1
    assert reflect(probe(4)).local_size == (4, 2, 1)
    files["sizes.glsl"] = "#define HEIGHT 3\n"
    assert reflect(probe(4)).local_size == (4, 3, 1)
    monkeypatch.setattr(shaderc, "version", lambda: "another")
    probe(4)
    assert len(compiles) == 4


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-4], lambda data: data[:-1] + b"\xff"])
def test_a_damaged_entry_is_compiled_again_and_mended(files, compiles, tmp_path, damage):
    spirv = probe()
    (entry,) = (tmp_path / "spirv").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert probe() == probe() == spirv and len(compiles) == 2


def test_readers_see_whole_entries_while_others_write(files, tmp_path):
    versions, seen = [bytes([i]) * 100_000 for i in range(4)], []

    def work(data):
        for _ in range(30):
            cache.store("kind", "key", data)
            seen.append(cache.load("kind", "key"))

    threads = [threading.Thread(target=work, args=[data]) for data in versions]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(seen) == 120 and set(seen) <= set(versions)
    assert len(list((tmp_path / "kind").iterdir())) == 1
