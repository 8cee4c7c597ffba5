"""Mixtures of experts: the routing of tokens, and the experts' MLPs."""
