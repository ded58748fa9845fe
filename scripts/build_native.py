"""Fill pumice/_lib with the bridge, shaderc and their licences. The build hook runs this, and so can a developer.

Every download and object file is kept in the cache under a name made from all that went into it, so a run does only
the work that has changed, and concurrent runs cannot disturb each other.
"""

import asyncio
import filecmp
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

ROOT = Path(__file__).resolve().parent.parent
NATIVE = ROOT / "engine" / "vulkan" / "native"
OUTPUT = ROOT / "pumice" / "_lib"
CACHE = Path(os.environ.get("PUMICE_CACHE") or user_cache_path("pumice", appauthor=False)).resolve() / "build"
SYSTEM = platform.system()


class BuildError(Exception):
    """A failure whose message is all that the user needs."""


class Package(NamedTuple):
    """A conda-forge package, with the build and digest of its linux-64 archive."""

    name: str
    version: str
    build: str
    sha256: str


KOMPUTE_VERSION = "0.9.0"
KOMPUTE_SHA256 = "98e583dc6e9731ff6d7a3e3317817e4d93f7b2945929619e29a56325db279949"
KOMPUTE_SOURCES = ("Tensor.cpp", "Algorithm.cpp", "Sequence.cpp")
DEFINES = (
    "NDEBUG",
    "FMT_HEADER_ONLY",
    "VULKAN_HPP_DISPATCH_LOADER_DYNAMIC=1",
    "KOMPUTE_OPT_LOG_LEVEL_DISABLED=1",
)

# Only the headers of these are used, so one archive serves every platform.
HEADERS = (
    Package("fmt", "12.2.0", "h76c4fd7_1", "022af33b6414620813d13c072251e96af68549657fa149fc41fbb4e71d99f115"),
    Package(
        "libvulkan-headers",
        "1.4.341.0",
        "h171cf75_0",
        "6b97dff7e4593b415de82a858058e459a019dd8f8f985e2f0cc4fbc942d7140a",
    ),
)
SHADER_COMPILER = (
    Package("shaderc", "2026.3", "hcebf71c_1", "2fa613c823868ef6e05c2e756b1767269f24796564ea9cf4efde61abaae2816e"),
    Package("glslang", "16.6.0", "h980caa0_0", "390b9e94b29b53366673e5460b433c9daa34788f5cdabf8b30bf40cf086c60dd"),
    Package("spirv-tools", "2026.4", "h7148c6a_0", "a24d01b6ebb6050734eb305ed08ba194b40f0d6682244485bb94f9c5f3588095"),
)
SHADER_LIBRARIES = {
    "Linux": ("lib/libshaderc.so.1", "lib/libglslang.so.16", "lib/libSPIRV-Tools.so", "lib/libSPIRV-Tools-opt.so"),
    "Darwin": (
        "lib/libshaderc.1.dylib",
        "lib/libglslang.16.dylib",
        "lib/libSPIRV-Tools.dylib",
        "lib/libSPIRV-Tools-opt.dylib",
    ),
    "Windows": ("Library/bin/*.dll",),
}
BRIDGE_NAMES = {"Linux": "libpumice_bridge.so", "Darwin": "libpumice_bridge.dylib", "Windows": "pumice_bridge.dll"}

# Linux loads one library for each name, and some Vulkan drivers bring another SPIRV-Tools or glslang, whose C++
# interface differs. Each private name is as long as the one it replaces, so that nothing in the file moves.
PRIVATE_NAMES = {
    "libglslang.so.16": "libpm-glsl.so.16",
    "libSPIRV-Tools.so": "libpm-spvtools.so",
    "libSPIRV-Tools-opt.so": "libpm-spvtools-opt.so",
}


def run(command: Sequence[str | Path], cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(
        words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        raise BuildError(f"{shlex.join(words)} failed:\n{result.stdout}")
    return result.stdout


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """Return the cache's folder `name`, which appears only once `make` has filled it."""
    folder = CACHE / name
    if not folder.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=CACHE) as scratch:
            partial = Path(scratch, name)
            partial.mkdir()
            make(partial)
            try:
                partial.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another build was quicker
                    raise
    return folder


def check_digest(archive: Path, expected: str) -> None:
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if found != expected:
        raise BuildError(f"{archive.name} has SHA-256 {found}, but {expected} was expected.")


def fetch_kompute() -> Path:
    stem = f"kp-{KOMPUTE_VERSION}"

    def make(folder: Path) -> None:
        print(f"Fetching Kompute {KOMPUTE_VERSION}", flush=True)
        # pip runs the archive's setup.py to read its metadata, so it must know the digest too.
        requirements = folder / "requirements.txt"
        requirements.write_text(f"kp=={KOMPUTE_VERSION} --hash=sha256:{KOMPUTE_SHA256}\n")
        options = ["--no-deps", "--no-binary", "kp", "--use-pep517", "--require-hashes"]
        run([sys.executable, "-m", "pip", "download", *options, "-r", requirements, "-d", folder])
        archive = folder / f"{stem}.tar.gz"
        check_digest(archive, KOMPUTE_SHA256)
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # absent before Python 3.10.12
            tar.extractall(folder)

    return cached(f"{stem}-{key(KOMPUTE_SHA256)}", make) / stem


async def download(package: Package, pinned: bool, folder: Path) -> None:
    # Imported late, so that a build from a full cache neither needs nor waits for it.
    import rattler
    from rattler import package_streaming

    channel = rattler.Channel("conda-forge")
    if pinned:
        url = f"{channel.base_url.rstrip('/')}/linux-64/{package.name}-{package.version}-{package.build}.conda"
        digest = package.sha256
    else:
        specs = [f"{each.name}=={each.version}" for each in SHADER_COMPILER]
        records = await rattler.solve([channel], specs, virtual_packages=rattler.VirtualPackage.detect())
        record = next(record for record in records if record.name.normalized == package.name)
        url, digest = record.url, (record.sha256 or b"").hex()
    archive = folder / url.rpartition("/")[2]
    await package_streaming.download_to_path(rattler.Client.default_client(), url, archive)
    check_digest(archive, digest)  # py-rattler 0.30 accepts a download that fails its own expected_sha
    package_streaming.extract(archive, folder)
    archive.unlink()


def fetch_package(package: Package) -> Path:
    """Unpack a package. Off Linux x86-64, binaries are pinned by version and checked against the channel's index."""
    pinned = package in HEADERS or (SYSTEM, platform.machine()) == ("Linux", "x86_64")

    def make(folder: Path) -> None:
        print(f"Fetching {package.name} {package.version}", flush=True)
        try:
            asyncio.run(download(package, pinned, folder))
        except Exception as error:  # py-rattler's errors share no narrower base
            raise BuildError(f"cannot fetch {package.name} {package.version} from conda-forge: {error}") from error

    return cached(f"{package.name}-{package.version}-{key(package, pinned or (SYSTEM, platform.machine()))}", make)


@cache
def compiler() -> tuple[str, ...]:
    if chosen := os.environ.get("CXX"):
        candidates = [shlex.split(chosen, posix=SYSTEM != "Windows")]
    else:
        candidates = [[name] for name in (("cl",) if SYSTEM == "Windows" else ("c++", "g++", "clang++"))]
    for command in candidates:
        if command and shutil.which(command[0]):
            return tuple(command)
    raise BuildError(
        f"no C++17 compiler was found (tried {', '.join(' '.join(command) for command in candidates)}). "
        "Install g++, clang++ or, on Windows, Visual Studio's build tools, or name a compiler in CXX."
    )


def build_bridge(kompute: Path, header_packages: Sequence[Path]) -> Path:
    own_sources = sorted(NATIVE.glob("*.cpp"))
    if not own_sources:
        raise BuildError(f"{NATIVE} holds no C++ source: the checkout is incomplete.")
    msvc = SYSTEM == "Windows"
    version = run(compiler() if msvc else [*compiler(), "--version"])
    includes = [kompute / "src" / "include", *(package / "include" for package in header_packages)]
    flags = [f"-D{define}" for define in DEFINES]
    if msvc:
        flags += ["/nologo", "/std:c++17", "/O2", "/EHsc", "/MD", "/utf-8", "/bigobj", "/DNOMINMAX"]
        flags += [f"/I{folder}" for folder in includes]
        link_flags = ["/nologo", "/LD", f"/Fe{BRIDGE_NAMES[SYSTEM]}"]
    else:
        flags += ["-std=c++17", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
        flags += [f"-isystem{folder}" for folder in includes]
        link_flags = ["-shared", "-pthread", "-o", BRIDGE_NAMES[SYSTEM]]
        # An undefined symbol should fail here, not when a user first loads the library.
        link_flags += ["-Wl,-x"] if SYSTEM == "Darwin" else ["-s", "-Wl,--no-undefined", "-ldl"]
    flags += shlex.split(os.environ.get("CXXFLAGS", ""), posix=not msvc)
    link_flags += shlex.split(os.environ.get("LDFLAGS", ""), posix=not msvc)
    own_headers = [path.read_bytes() for path in sorted(NATIVE.glob("*.h*"))]

    def compile_source(source: Path) -> Path:
        def make(folder: Path) -> None:
            print(f"Compiling {source.name}", flush=True)
            warnings = run([*compiler(), *flags, "-c", source], cwd=folder)
            if source in own_sources:  # Kompute's own warnings are many, and cannot be fixed here.
                print(warnings, end="")

        headers = own_headers if source in own_sources else []
        folder = cached(f"{source.stem}-{key(version, compiler(), flags, source.read_bytes(), headers)}", make)
        return folder / source.with_suffix(".obj" if msvc else ".o").name

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, [*own_sources, *(kompute / "src" / name for name in KOMPUTE_SOURCES)]))

    def link(folder: Path) -> None:
        run([*compiler(), *objects, *link_flags], cwd=folder)

    return cached(f"bridge-{key(objects, link_flags)}", link) / BRIDGE_NAMES[SYSTEM]


def shader_libraries(packages: Sequence[Path]) -> list[Path]:
    def make(folder: Path) -> None:
        for pattern in SHADER_LIBRARIES[SYSTEM]:
            libraries = [path for package in packages for path in package.glob(pattern)]
            if not libraries:
                raise BuildError(f"conda-forge's shaderc packages for this platform hold no {pattern}.")
            for library in libraries:
                content = library.read_bytes()
                for name, private in PRIVATE_NAMES.items():
                    content = content.replace(f"\0{name}\0".encode(), f"\0{private}\0".encode())
                target = folder / PRIVATE_NAMES.get(library.name, library.name)
                target.write_bytes(content)
                shutil.copymode(library, target)

    return sorted(cached(f"shader-libraries-{key(packages, SHADER_LIBRARIES, PRIVATE_NAMES)}", make).iterdir())


def publish(files: dict[Path, Path]) -> None:
    """Make the output folder hold exactly these copies."""
    for target, source in files.items():
        if target.is_file() and filecmp.cmp(source, target, shallow=False):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        # Writing in place would crash the processes that have the old library mapped.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=OUTPUT) as scratch:
            os.replace(shutil.copy(source, scratch), target)
    for path in list(OUTPUT.rglob("*")):
        if path.is_file() and path not in files and not path.parent.name.startswith(".partial-"):
            path.unlink(missing_ok=True)


def build() -> None:
    if SYSTEM not in BRIDGE_NAMES:
        raise BuildError(f"{SYSTEM} is not supported; Linux, macOS and Windows are.")
    compiler()  # its lack should be reported before the downloads
    kompute = fetch_kompute()
    packages = {package: fetch_package(package) for package in (*HEADERS, *SHADER_COMPILER)}
    libraries = shader_libraries([packages[package] for package in SHADER_COMPILER])
    libraries.append(build_bridge(kompute, [packages[package] for package in HEADERS]))

    files = {OUTPUT / library.name: library for library in libraries}
    files[OUTPUT / "licenses" / "kompute" / "LICENSE"] = kompute / "LICENSE"
    for package, folder in packages.items():
        licences = folder / "info" / "licenses"
        texts = [path for path in licences.rglob("*") if path.is_file()]
        if not texts:
            raise BuildError(f"{package.name} came without its licence, which the wheel must carry.")
        files |= {OUTPUT / "licenses" / package.name / path.relative_to(licences): path for path in texts}
    publish(files)


if __name__ == "__main__":
    try:
        build()
    except (BuildError, OSError) as failure:
        sys.exit(f"Cannot build Pumice's native libraries: {failure}")
