"""How values pass between a pool and its own processes.

Everything is pickled, with large buffers beside the pickle. A process cannot import what a script
or a notebook defines, so those functions and classes, and the globals that they use, are
*definitions*. The pool's `catalog.py` notices when one changes, and a process's `mirror.py`
installs each *revision* once.
"""
