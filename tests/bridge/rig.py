"""Real scheduler processes, and a gateway's end of the bridge on the test's own loop."""

import asyncio
import functools
import shlex
import signal
import sys
from contextlib import ExitStack

import numpy as np
import zmq

from loadtest.servers import scheduler
from scheduler_bridge import model_files, protocol
from scheduler_bridge.client.fleet import Fleet
from scheduler_bridge.client.stream import ReplyStream
from scheduler_bridge.protocol import ID_DTYPE, Sampling, Submit

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def smol():
    return model_files.fetch(SMOL)


def prompt(seed, length=50, after=()):
    return np.concatenate([after, np.random.default_rng(seed).integers(100, 40_000, length)]).astype(ID_DTYPE)


async def until(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.01)


class Reply:
    """One stream's outputs, as they come."""

    def __init__(self, fleet, ids, max_tokens=4, conversation=None, sampling=None, **fields):
        self.outputs = []
        request = Submit(id="", sampling=sampling or Sampling(max_tokens), **fields)
        self.stream = ReplyStream(fleet, request, ids, self._deliver, conversation)

    def _deliver(self, output):
        assert not self.finish, "an output came after the finish"
        self.outputs.append(output)

    async def opened(self):
        await self.stream.open()
        return self

    async def begun(self):
        await self.stream.open()
        await until(lambda: self.outputs)
        return self

    async def ended(self, timeout_s=30):
        await until(lambda: self.finish, timeout_s)
        return self

    @property
    def ids(self):
        return [each for output in self.outputs for each in output.ids]

    @property
    def finish(self):
        return self.outputs[-1].finish if self.outputs else None

    @property
    def cached(self):
        return self.outputs[0].cached_tokens

    @property
    def address(self):
        return self.stream.placement.link.address


async def ask(*arguments, **fields):
    return await (await Reply(*arguments, **fields).opened()).ended()


class Rig(ExitStack):
    """Starts schedulers and fleets for one test, and stops them at its end."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.by_address = {}
        self.tasks = []

    def python(self, *command):
        """A stand-in for the interpreter, which runs `command` with the same arguments."""
        script = self.folder / f"python{len(list(self.folder.iterdir()))}"
        script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        script.chmod(0o700)
        return script

    def start(self, *flags, odd=None, wait=True, **options):
        """A `sim` scheduler, unless the flags say otherwise. `odd` holds variables for `odd_engine`."""
        if odd is not None:
            options |= {"env": odd, "python": self.python(sys.executable, "-m", "tests.bridge.odd_engine")}
        flags = ("--model", smol().folder, "--engine", "sim", *flags)
        running = self.enter_context(scheduler(*flags, wait=wait, **options))
        self.callback(running.process.send_signal, signal.SIGKILL)
        self.by_address[running.address] = running
        return running

    def several(self, count, *flags, **options):
        started = [self.start(*flags, wait=False, **options) for _ in range(count)]
        for each in started:
            each.wait_for_log("The scheduler is ready")
        return started

    async def fleet(self, *schedulers, keys=None, vocabulary=None, shape=None, wait=True):
        addresses = [getattr(each, "address", each) for each in schedulers]
        fleet = Fleet(addresses, vocabulary or smol().vocabulary_hash, keys, shape)
        self.tasks.append(asyncio.create_task(fleet.run()))
        await until(lambda: len(fleet.ready if wait else fleet.links) == len(addresses))
        return fleet

    def socket(self, kind=zmq.DEALER):
        socket = self.enter_context(zmq.Context.instance().socket(kind))
        socket.linger, socket.rcvtimeo = 0, 20_000
        return socket

    def bare_gateway(self, running):
        """A socket that has shaken hands, and from then on sends only what the test does."""
        socket = self.socket()
        socket.connect(running.address)
        socket.send(protocol.encode(protocol.Hello(protocol.VERSIONS, smol().vocabulary_hash)))
        next_message(socket, protocol.Welcome)
        return socket


def next_message(socket, kind):
    while not isinstance(message := protocol.decode_at_gateway(socket.recv()), kind):
        pass
    return message
