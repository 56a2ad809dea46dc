"""The command functions, one module for each command or group of related commands.

The docstring of a command function is its `--help` text, and its parameter names are option names.
"""
