"""Reading and setting which event loop and task asyncio takes to be running on this thread.

These are asyncio's own functions and not wrappers, because a signal handler could run inside a
wrapper, and because they are on the path of every small operation of the torch backend.
"""

import asyncio

running_loop_or_none = asyncio._get_running_loop
set_running_loop = asyncio._set_running_loop
enter_task = asyncio._enter_task
leave_task = asyncio._leave_task
