"""The layers that vLLM has for Flash-Next alone. It runs them in graphs, and never compiles them."""
