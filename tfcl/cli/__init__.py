"""The command-line interface: flag parsing, progress display and error reporting."""
