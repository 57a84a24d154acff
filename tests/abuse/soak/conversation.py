"""One side of one connection: it sends, receives, calls and cancels, and then ends somehow."""

import asyncio
import collections
import contextlib
import random

import numpy as np

import aiocomm
from tests.abuse.soak.actor import LARGEST, SCRIBBLE, noise, random_size
from tests.abuse.soak.ledger import MOST_MESSAGES, Fate

TAGS = 4
REGION_BYTES = 1 << 20
HANDLERS = ("plain", "async", "bounded")
ENDINGS = (aiocomm.EndpointClosedError, aiocomm.PeerFailedError, aiocomm.DiscardedError)

_NUMBER_BYTES = 8
_END = b""
_FORMS = ("bytes", "array", "strided", "structure", "reference")


class Conversation:
    """`sides` is the connection's ledger. Both ends work out the same messages from `key`."""

    def __init__(self, actor, endpoint, sides, side, key):
        self.actor = actor
        self.random = actor.random
        self.endpoint = endpoint
        self.own = sides[side]
        self.keys = 2 * key + side, 2 * key + 1 - side
        self.largest = random.Random(key).choice([100, 3000, 20_000, 100_000, 500_000, LARGEST])
        # A cancellation polls the link, so only a calm conversation can show a lost wake-up.
        self.restlessness = random.Random(~key).choice([0, 0.05, 0.4])
        self.has_thief = self.restlessness and self.random.random() < 0.3
        self.has_left = False
        self.latest = [-1] * TAGS
        self.spent_buffers = collections.deque()

    async def run(self):
        self.own["uses_shm"] = self.endpoint.transport == "shm"
        async with asyncio.TaskGroup() as group:
            leaving = group.create_task(self.leave_early())
            work = [self.send_all(tag) for tag in range(TAGS)]
            work += [self.receive_all(), self.call_all(), self.call_all(), self.use_memory()]
            await asyncio.gather(*(group.create_task(self.until_the_end(each)) for each in work))
            if not self.has_left:
                leaving.cancel()
        await self.endpoint.close()
        self.check_spent_buffers(0)

    async def leave_early(self):
        if self.random.random() < 0.6:
            return
        await asyncio.sleep(self.random.expovariate(30))
        self.has_left = True
        how = self.random.choice(["close", "discard", "abort"])
        self.actor.counts["early endings"] += 1
        if how == "abort":
            self.own["broke_it"] = True
            self.endpoint.abort()
        else:
            await getattr(self.endpoint, how)()

    async def until_the_end(self, work):
        try:
            await work
        except ENDINGS as error:
            if isinstance(error, aiocomm.PeerFailedError):
                self.own["saw_failure"] = True
            assert self.has_left or not isinstance(error, aiocomm.DiscardedError)

    def is_restless(self):
        return self.random.random() < self.restlessness

    async def outcome(self, request):
        """Its result; or, now and then, `Withdrawn` or `TimeoutError` for having given up."""
        if not self.is_restless():
            return await request
        if self.random.random() < 0.5:
            try:
                async with self.actor.impatience():
                    return await request
            except TimeoutError:
                self.actor.counts["cancellations"] += 1
                raise
        if self.random.random() < 0.8:
            await self.actor.dawdle()
        if request.cancel():
            self.actor.counts["cancellations"] += 1
            raise Withdrawn
        return await request

    def message(self, key, number):
        """Its form, and its bytes."""
        dice = random.Random(key * MOST_MESSAGES + number)
        body = noise(key + number, random_size(dice, self.largest))
        return dice.choice(_FORMS), np.concatenate([np.array([number]).view(np.uint8), body])

    # Sending.

    async def send_all(self, tag):
        most = self.random.choice([20, 100, MOST_MESSAGES if self.largest <= 100_000 else 50])
        numbers = range(tag, self.random.randrange(most), TAGS)
        window = asyncio.Semaphore(self.random.choice([1, 1, 4, 50]))

        async def send(number):
            try:
                await self.until_the_end(self.send(number, tag))
            finally:
                window.release()

        async with asyncio.TaskGroup() as group:
            for number in numbers:
                await window.acquire()
                group.create_task(send(number))
        await self.endpoint.send(_END, tag)

    async def send(self, number, tag):
        form, content = self.message(self.keys[0], number)
        data, fates = dress(form, content), self.own["sent"]
        complete = self.random.choice(["local"] * 4 + ["delivered", "matched", "now", "flush"])
        fates[number] = Fate.UNKNOWN
        try:
            if complete == "now":
                self.endpoint.send_nowait(data, tag)
            else:
                level = "local" if complete == "flush" else complete
                await self.outcome(self.endpoint.send(data, tag, complete=level))
        except (Withdrawn, aiocomm.WouldBlockError, aiocomm.DiscardedError):
            fates[number] = Fate.WITHDRAWN
        except TimeoutError:
            pass
        else:
            fates[number] = Fate.DELIVERED if complete in ("delivered", "matched") else Fate.LEFT
        finally:
            if form != "reference":
                (data if form == "strided" else content)[...] = SCRIBBLE
        if complete == "flush":
            earlier = fates == Fate.LEFT
            with contextlib.suppress(Withdrawn, TimeoutError):
                await self.outcome(self.endpoint.flush())
                fates[earlier] = Fate.DELIVERED

    # Receiving.

    async def receive_all(self):
        async with asyncio.TaskGroup() as group:
            thief = group.create_task(self.until_the_end(self.borrow_messages()))
            readers = [self.until_the_end(self.receive_until_end(tag)) for tag in range(TAGS)]
            await asyncio.gather(*map(group.create_task, readers))
            thief.cancel()
        for tag in range(TAGS):
            while self.endpoint.probe(tag):  # what the thief had at the end
                await self.until_the_end(self.receive(tag))
        self.own["read_all"] = not (self.has_left or self.endpoint.worker._is_closing)

    async def receive_until_end(self, tag):
        is_slow = self.random.random() < 0.15
        while await self.receive(tag):
            if is_slow:
                await self.actor.dawdle()

    async def borrow_messages(self):
        """Match messages and give them back, by cancelling or dropping the receive."""
        while self.has_thief and not self.endpoint.closed:
            buffer = np.empty(self.largest + _NUMBER_BYTES, np.uint8)
            source = self.random.choice([self.endpoint.recv, self.endpoint.recv_into])
            arguments = [buffer] if source == self.endpoint.recv_into else []
            request = source(*arguments, 0, mask=2**64 - TAGS)
            try:
                await self.actor.dawdle()
            finally:
                if self.random.random() < 0.5:
                    request.cancel()
                del request
                buffer[:4096] = SCRIBBLE
            await self.actor.dawdle()

    async def receive(self, tag):
        """Returns whether more may come."""
        size = self.random.choice([0, 0, 100, self.largest + _NUMBER_BYTES])
        while True:
            try:
                content = await (self.receive_into(tag, size) if size else self.receive_new(tag))
                break
            except (Withdrawn, TimeoutError):
                pass
            except aiocomm.TruncatedError as error:
                size = error.nbytes
            except aiocomm.MismatchError:
                size = 0
        if content.size == 0:
            return False
        number = int(content[:_NUMBER_BYTES].view(np.int64)[0])
        assert 0 <= number < MOST_MESSAGES and number % TAGS == tag, f"tag {tag} has {number}"
        assert np.array_equal(content, self.message(self.keys[1], number)[1]), f"{number} differs"
        assert self.has_thief or number > self.latest[tag], f"{number} came late"
        self.latest[tag] = number
        self.own["received"][number] += 1
        self.actor.counts[f"messages over {self.endpoint.transport}"] += 1
        return True

    async def receive_new(self, tag):
        data = await self.outcome(self.endpoint.recv(tag))
        if isinstance(data, dict):
            return np.concatenate([np.frombuffer(data["head"], np.uint8), *data["rest"]])
        return np.frombuffer(data, np.uint8)

    async def receive_into(self, tag, size):
        is_strided = size < 1 << 20 and self.random.random() < 0.2
        buffer = np.empty(2 * size, np.uint8)[::2] if is_strided else np.empty(size, np.uint8)
        try:
            status = await self.outcome(self.endpoint.recv_into(buffer, tag))
        except (Withdrawn, TimeoutError):
            self.spent_buffers.append(buffer[: 1 << 20])
            self.spent_buffers[-1][:] = SCRIBBLE
            self.check_spent_buffers(4)
            raise
        return buffer[: status.nbytes].copy()

    def check_spent_buffers(self, keep):
        while len(self.spent_buffers) > keep:
            assert (self.spent_buffers.popleft() == SCRIBBLE).all(), "a cancelled receive wrote on"

    # Calls and remote memory.

    async def call_all(self):
        for _ in range(self.random.randrange(15)):
            key, size = self.random.getrandbits(48), random_size(self.random, self.largest)
            argument = noise(key, size).copy()
            try:
                call = self.endpoint.call(self.random.choice(HANDLERS), key, argument)
                reply = await self.outcome(call)
            except (Withdrawn, TimeoutError):
                continue
            finally:
                argument[:] = SCRIBBLE
            assert np.array_equal(reply, noise(key + 1, size)), "a reply differs"
            self.actor.counts["calls"] += 1

    async def use_memory(self):
        if self.random.random() < 0.7:
            return
        key = await self.endpoint.call("expose")
        for _ in range(self.random.randrange(10)):
            expected = noise(self.random.getrandbits(48), random_size(self.random, REGION_BYTES))
            written, read = expected.copy(), np.empty_like(expected)
            try:
                try:
                    await self.outcome(self.endpoint.put(written, key))
                finally:
                    written[:] = SCRIBBLE
                await self.outcome(self.endpoint.get(read, key))
            except (Withdrawn, TimeoutError):
                continue
            except aiocomm.AccessError:
                # The peer closes the region after the connection, and we may see that first.
                return await self.endpoint.wait_closed()
            assert np.array_equal(read, expected), "remote memory differs"
            self.actor.counts["puts and gets"] += 1


class Withdrawn(Exception):
    """`cancel()` answered true."""


def dress(form, content):
    """`content` as one of the kinds of data that take different ways through the engine."""
    if form == "bytes":
        return content.data
    if form == "strided":
        return np.repeat(content, 2)[::2]
    if form == "structure":
        return {"head": content[:20].tobytes(), "rest": np.array_split(content[20:], 2)}
    if form == "reference":
        shared = aiocomm.empty(content.size, np.uint8)
        shared[:] = content
        return aiocomm.by_reference(shared)
    return content
