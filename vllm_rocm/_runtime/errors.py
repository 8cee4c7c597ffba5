"""The package's own exceptions."""


class UnsupportedError(Exception):
    """Our kernels can't take this card or these tensors, so the caller falls back. The message is the reason."""


class ArgumentError(ValueError, RuntimeError):
    """Bad input that both a Python function and its raw op refuse. Callers may catch either's type."""
