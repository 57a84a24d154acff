"""An HTTP service that streams a language model's tokens from a pool of processes.

    pip install aiohttp torch transformers
    python examples/language_service.py --model distilbert/distilgpt2
    curl -N localhost:8000/generate -d '{"prompt": "Once upon a time", "tokens": 40}'

`--model` is a name on Hugging Face or a folder. `POST /reload` loads it again in every process,
and `GET /status` says what each is doing. There is no authentication, so it listens on loopback.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aiohttp import web

import aiocomm

POOL = web.AppKey("pool", aiocomm.Pool)
GENERATIONS_PER_PROCESS = 8
LONGEST_REQUEST = 64 << 10


class Model:
    """Each process has one. Only they import torch."""

    def __init__(self, source: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self.source = source
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.network = self.load()
        self.generating = self.tokens_made = 0

    def load(self) -> Any:
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(self.source, use_safetensors=True)
        for weights in network.requires_grad_(False).parameters():
            weights.data = weights.data.clone()  # They may map a file that will be overwritten.
        return network

    async def reload(self) -> None:
        """Generations go on meanwhile, and end with the weights that they began with."""
        self.network = await asyncio.to_thread(self.load)

    def status(self) -> dict[str, int]:
        return {"pid": os.getpid(), "generating": self.generating, "tokens_made": self.tokens_made}

    def generate(self, prompt: str, count: int) -> Iterator[dict[str, Any]]:
        """Yield the process's id, and then the text of each likeliest next token."""
        import torch

        network, inputs = self.network, self.tokenizer.encode(prompt)
        most = network.config.max_position_embeddings
        if not inputs or len(inputs) + count > most:
            raise ValueError(f"the prompt must not be empty, or pass {most} tokens with the answer")
        cache, unsent = None, []
        self.generating += 1
        try:
            yield {"pid": os.getpid()}
            for _ in range(count):
                output = network(torch.tensor([inputs]), past_key_values=cache, use_cache=True)
                cache, inputs = output.past_key_values, [int(output.logits[0, -1].argmax())]
                self.tokens_made += 1
                if inputs[0] == self.tokenizer.eos_token_id:
                    return
                unsent += inputs
                text = self.tokenizer.decode(unsent)
                if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # A token may end mid-character.
                    yield {"text": text}
                    unsent.clear()
        finally:
            self.generating -= 1


async def read_request(request: web.Request) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        match await request.json():
            case {"prompt": str(prompt), **rest}:
                count = rest.get("tokens", 40)
                if type(count) is int and count > 0:
                    return prompt, count
    raise web.HTTPBadRequest(text='send JSON such as {"prompt": "Hello", "tokens": 40}\n')


async def generate(request: web.Request) -> web.StreamResponse:
    """Answer with a JSON object on each line. A client that leaves cancels this, and the stream."""
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    try:
        async with request.app[POOL].stream("generate", *await read_request(request)) as lines:
            async for line in lines:
                await response.prepare(request)
                await response.write(json.dumps(line).encode() + b"\n")
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"{error}\n") from None
    except aiocomm.PeerFailedError as error:
        await response.prepare(request)
        await response.write(json.dumps({"error": str(error)}).encode() + b"\n")
    return response


async def reload(request: web.Request) -> web.Response:
    # Even if the client leaves, no process may be left with the old weights.
    reloaded = await asyncio.shield(request.app[POOL].broadcast("reload"))
    return web.json_response({"processes": len(reloaded)})


async def status(request: web.Request) -> web.Response:
    return web.json_response(await request.app[POOL].broadcast("status"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream a language model's tokens over HTTP.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    async def with_pool(app: web.Application) -> AsyncIterator[None]:
        async with aiocomm.Pool(
            arguments.processes, Model, args=[arguments.model], concurrency=GENERATIONS_PER_PROCESS
        ) as app[POOL]:
            yield

    app = web.Application(client_max_size=LONGEST_REQUEST)
    app.cleanup_ctx.append(with_pool)
    app.add_routes(
        [web.post("/generate", generate), web.post("/reload", reload), web.get("/status", status)]
    )
    web.run_app(app, host="127.0.0.1", port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
