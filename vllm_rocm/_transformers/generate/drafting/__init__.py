"""Finds the sources of drafts that a call asks for, and sets them up for the fused decoder."""
