"""How a worker lets people see inside it.

- `survey.py` lists what is under way, for `pending()` and for the two modules that follow.
- `watchdog.py` warns of what has waited for `warn_after`.
- `reporting.py` answers `aiocomm status`.
- `tracing.py` turns on the recording for `aiocomm run --trace`.
"""
