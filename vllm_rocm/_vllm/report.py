"""What the plugin says in vLLM's log.

vLLM sets its log up after it has run the plugins, so lines wait here until a model is loaded.
"""

import logging

# vLLM sets up a handler for its own loggers only.
logger = logging.getLogger("vllm.vllm_rocm")

_waiting: dict[str, int] = {}


def warn(line: str) -> None:
    _waiting[line] = logging.WARNING


def inform(line: str) -> None:
    _waiting[line] = logging.INFO


def leaves(family: str, reason: str | None) -> bool:
    """Whether there is a reason to leave a layer to vLLM. Many layers share one, and it is logged once."""
    if reason:
        inform(f"vllm_rocm leaves {family} to vLLM where {reason}.")
    return bool(reason)


def flush() -> None:
    for line, level in _waiting.items():
        logger.log(level, "%s", line)
    _waiting.clear()
