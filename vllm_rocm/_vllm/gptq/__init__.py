"""The layers of GPTQ and AutoRound that vLLM refuses: those of 2 or 3 bits, and those with zero points."""
