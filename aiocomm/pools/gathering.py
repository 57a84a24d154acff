"""One request for the outcomes of several, for a broadcast."""

from __future__ import annotations

from typing import Any

from aiocomm._fast import Engine, Promise, Request


def gather_in_order(engine: Engine, requests: list[Request[Any]]) -> Request[list[Any]]:
    """It ends when all have, with their results or the first one's error."""
    is_cancelled = False

    async def wait_for_all() -> None:
        results, errors = [], []
        for request in requests:
            try:
                results.append(await request)
            except BaseException as error:
                if is_cancelled or isinstance(error, GeneratorExit):
                    return
                errors.append(error)
        if errors:
            promise.set_error(errors[0])
        else:
            promise.set_result(results)

    def cancel() -> bool:
        nonlocal is_cancelled
        is_cancelled = True
        for request in requests:
            request.cancel()
        return True

    # An inline task's own request would raise a copy of the error.
    promise = Promise(engine, list, cancel)
    whole = promise.make_request()
    engine.run(wait_for_all(), "broadcast").release()
    return whole
