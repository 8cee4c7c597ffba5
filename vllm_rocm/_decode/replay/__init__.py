"""Runs a pass of the decoder again without its Python.

tracing.py       The blocks run as they are, and their calls of ops are noted.
traced_pass.py   Those calls are made again, with their results at fixed addresses. This holds for any cache.
                 The launches of the calls that don't touch the cache are recorded in C++, and started from there.
replayer.py      For a step, all the launches are recorded for one cache, and started as a list or as a graph.
repeated_pass.py Holds on to that list while its addresses stay.
"""
