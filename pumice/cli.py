"""The `pumice` command. The subcommands are the modules of pumice.commands."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from pumice import __version__
from pumice.commands import devices, models, traces, upscale

BAD_INPUT, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    # On Windows a pipe has the local code page, which may lack × or a letter of a file's name.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="pumice", description="Run and train neural networks on any GPU.")
    parser.add_argument("--version", action="version", version=f"pumice {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (devices, models, traces, upscale):
        module.register(subparsers)
    options = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pumice").setLevel(logging.INFO)
    try:
        return int(options.run(options))
    except BrokenPipeError:  # as under `| head`; Python would complain again as it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, ImportError) as error:
        print(f"pumice: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
