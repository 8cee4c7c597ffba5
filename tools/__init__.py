"""Build, audit and test tooling. None of it is installed."""
