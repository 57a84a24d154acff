"""`aiocomm status`: who waits for whom in a running job.

- `asking.py` finds the processes and collects their answers, which `core/insight` gives.
- `verdict.py` works out what is being waited for, and `rendering.py` writes it all down.
"""
