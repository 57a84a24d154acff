"""Runs the real collective algorithms on a simulated network, with a virtual clock.

`job.simulate` takes every rank's plans from the real `Planner`, follows their steps as the engine's
executor does, checks the results and returns what the collective cost. No data is moved:
`memory.py` tracks whose inputs each range of bytes holds.

A race is found from the order of the steps, so it does not matter who wins it in virtual time.
"""
