"""The vLLM plugin. A feature's module imports vLLM, so nothing but `plugin` may import one at its top level."""
