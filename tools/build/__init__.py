"""Decides what to build and drives CMake. It runs before anything is installed, on the standard library."""


class BuildError(Exception):
    """The build can't go on. The message says what to do."""
