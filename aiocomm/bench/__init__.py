"""The benchmark. `rows` says what is measured, and `loops` how aiocomm does each row."""
