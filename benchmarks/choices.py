"""What the command line asked of the sections."""

ONLY: tuple[str, ...] = ()
TUNE = False


def wanted(name: str) -> bool:
    return not ONLY or any(part in name for part in ONLY)
