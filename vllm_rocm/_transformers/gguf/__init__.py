"""Loads the GGUF files of llama.cpp as transformers models whose weights stay packed."""
