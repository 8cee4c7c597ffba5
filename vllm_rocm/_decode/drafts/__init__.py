"""Guesses at the coming tokens, which the model checks in one pass. They change nothing but speed.

drafter.py       What a source of drafts must do. lookup.py, assistant.py and mtp.py are the sources.
draft_model.py   The steps of a model that drafts, for the last two of those.
planner.py       Chooses each pass's source and its number of drafts, under the costs of costs.py.
noise.py         The random numbers of coming draws, which the model and the drafter share.
"""
