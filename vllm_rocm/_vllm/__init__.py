"""The vLLM plugin. Only `plugin`, `policy`, `hooks` and `raw_ops` can be imported without vLLM."""
