"""What the command line asked of the sections."""

ONLY: tuple[str, ...] = ()
TUNE = False
FILES = None  # the folder that scripts/check-models --save has filled


def wanted(name: str) -> bool:
    return not ONLY or any(part in name for part in ONLY)
