"""The subcommands. Each module has `register(commands)`, which adds parsers whose `run` gives the exit status."""
