"""The subcommands. Each module has `register(commands)`, which adds parsers whose `run` gives the exit status."""

import argparse
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
