"""The .pmtrace format, its writer and its reader. docs/trace-format.md describes the file."""
