"""Debian's packages for any architecture, through an apt whose state is in the cache. Nothing needs root."""

import getpass
import os
from pathlib import Path

from building.cache import cached, key, run

RELEASE = "trixie"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _apt(state: Path, architecture: str, release: str = RELEASE) -> list[str]:
    """Fetch the release's index into `state`, and return an apt-get command that uses it and nothing installed."""
    # The mirror is the one from which this system takes Debian's packages.
    mirrors = run(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]).split()
    mirror = os.environ.get("DEBIAN_MIRROR") or next((one for one in mirrors if one.endswith("/debian/")), None)
    if mirror is None:
        raise OSError("apt knows no mirror of Debian. Name one in DEBIAN_MIRROR.")
    for folder in ("lists", "archives"):
        (state / folder / "partial").mkdir(parents=True)
    (state / "status").touch()
    sources = (f"{kind} [signed-by={KEYRING}] {mirror} {release} main\n" for kind in ("deb", "deb-src"))
    (state / "sources.list").write_text("".join(sources))
    # The system's hooks would touch the system's own caches.
    (state / "apt.conf").write_text("#clear APT::Update;\n#clear DPkg;\n")
    settings = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::Cache": state,
        "Dir::State": state,
        "Dir::State::Status": state / "status",
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Sandbox::User": getpass.getuser(),
    }
    apt = ["apt-get", "-qq", f"-c={state / 'apt.conf'}", *(f"-o={name}={value}" for name, value in settings.items())]
    run([*apt, "update"])
    return apt


def unpack(architecture: str, *packages: str, release: str = RELEASE) -> Path:
    """Return a root folder that holds the packages and all that they depend on."""

    def make(root: Path) -> None:
        print(f"Fetching Debian's {', '.join(packages)} for {architecture}", flush=True)
        state = root.with_name("apt")
        run([*_apt(state, architecture, release), "install", "--download-only", "--no-install-recommends", *packages])
        for archive in (state / "archives").glob("*.deb"):
            run(["dpkg-deb", "--extract", archive, root])
        (root / "lib").symlink_to("usr/lib")  # where programs look for the dynamic linker

    return cached(f"debian-{architecture}-{key(release, packages)}", make)


def sources(*packages: str) -> Path:
    """Return a folder with a subfolder for each source package, as its makers released it."""

    def make(folder: Path) -> None:
        print(f"Fetching the source of Debian's {', '.join(packages)}", flush=True)
        state = folder.with_name("apt")
        run([*_apt(state, "amd64"), "source", "--download-only", *packages], cwd=state)
        for package in packages:
            (folder / package).mkdir()
            archive = next(state.glob(f"{package}_*.orig.tar.*"))
            run(["tar", "--extract", "--strip-components=1", "--file", archive], cwd=folder / package)

    return cached(f"debian-sources-{key(RELEASE, packages)}", make)
