"""What the build fetches: Kompute's source from PyPI, and headers and libraries from conda-forge."""

import asyncio
import hashlib
import sys
import tarfile
from pathlib import Path
from typing import Any, NamedTuple

from building.cache import BuildError, cached, key, run
from building.targets import OLDEST_MACOS, Target


class Package(NamedTuple):
    """A conda-forge package, with the build and digest of its linux-64 archive if it has one."""

    name: str
    version: str
    build: str = ""
    sha256: str = ""


KOMPUTE_VERSION = "0.9.0"
KOMPUTE_SHA256 = "98e583dc6e9731ff6d7a3e3317817e4d93f7b2945929619e29a56325db279949"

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
# conda-forge's libraries need its C++ runtime, which only Linux is sure to have. macOS has no Vulkan driver of its own.
RUNTIMES = {
    "Linux": (),
    "Darwin": (Package("libcxx", "*"), Package("moltenvk", "1.4.*")),
    "Windows": (Package("vc14_runtime", "*"),),
}
# The oldest system that a wheel is for, in conda's terms.
OLDEST = {"Linux": ("__glibc", "2.34"), "Darwin": ("__osx", OLDEST_MACOS), "Windows": ("__win", "10")}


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


async def solve(target: Target, specs: list[str]) -> list[Any]:
    """Choose conda-forge's packages that run on the target's oldest system."""
    import rattler

    system, version = OLDEST[target.system]
    oldest = rattler.GenericVirtualPackage(
        rattler.PackageName(system), rattler.Version(version), rattler.BuildString("0")
    )
    subdirs = [rattler.Platform(name) for name in (target.subdir, "noarch")]
    return await rattler.solve(["conda-forge"], specs, platforms=subdirs, virtual_packages=[oldest])


async def download(package: Package, among: tuple[Package, ...], target: Target | None, folder: Path) -> None:
    """Unpack the build for `target` that suits the other packages, or with no target the pinned one."""
    # Imported late, so that a build from a full cache neither needs nor waits for it.
    import rattler
    from rattler import package_streaming

    channel = rattler.Channel("conda-forge")
    if target is None:
        url = f"{channel.base_url.rstrip('/')}/linux-64/{package.name}-{package.version}-{package.build}.conda"
        digest = package.sha256
    else:
        records = await solve(target, [f"{each.name} {each.version}" for each in among])
        record = next(record for record in records if record.name.normalized == package.name)
        url, digest = record.url, (record.sha256 or b"").hex()
    archive = folder / url.rpartition("/")[2]
    await package_streaming.download_to_path(rattler.Client.default_client(), url, archive)
    check_digest(archive, digest)  # py-rattler 0.30 accepts a download that fails its own expected_sha
    package_streaming.extract(archive, folder)
    archive.unlink()


def fetch_packages(packages: tuple[Package, ...], target: Target | None = None) -> dict[str, Path]:
    """Unpack each package, and return the folders by name.

    Off Linux x86-64, binaries are pinned by version and checked against the channel's index.
    """
    pinned = target is None or target.subdir == "linux-64"

    def fetch(package: Package) -> Path:
        def make(folder: Path) -> None:
            print(f"Fetching {package.name} {package.version}", flush=True)
            try:
                asyncio.run(download(package, packages, None if pinned else target, folder))
            except Exception as error:  # py-rattler's errors share no narrower base
                raise BuildError(f"cannot fetch {package.name} {package.version} from conda-forge: {error}") from error

        version = package.version.replace("*", "x")
        return cached(f"{package.name}-{version}-{key(package, pinned or (target, packages))}", make)

    return {package.name: fetch(package) for package in packages}
