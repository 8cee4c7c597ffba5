"""The vLLM plugin. A family's module imports vLLM, so nothing but `plugin` may import one at its top level."""
