"""`forebay scheduler` whose `sim` has ranks, lacks capabilities, or dies or hangs on certain prompts."""

import os
import sys
import time

from msgspec.structs import replace

from gateway.cli import main
from scheduler_bridge import engines
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.protocol import Output

KILLS, HANGS, IDLES = 13, 14, 15  # as a prompt's first id; after the last it still obeys commands
FAILS = 16  # only that request


class Odd:
    """Wraps `sim`, and misbehaves as the ODD_* variables and the requests tell it to."""

    max_batch_requests = grammars = None

    def __init__(self, sim):
        lacking = os.environ.get("ODD_LACKS", "").split()
        ranks = int(os.environ.get("ODD_RANKS", 1))
        self.info = replace(sim.info, ranks=ranks, capabilities=sim.info.capabilities.difference(lacking))
        self.check, self._sim = sim.check, sim

    def why_unable(self, request):
        if request.sampling.logit_bias:
            return "logit_bias: this engine has none"
        return "seed: 13 is unlucky" if request.sampling.seed == 13 else None

    def run(self, channel):
        receive, self._send = channel.receive, channel.send
        channel.receive = lambda timeout_s=0: [self._inspect(command) for command in receive(timeout_s)]
        self._sim.run(channel)

    def _inspect(self, command):
        if not isinstance(command, Start):
            return command
        if command.ids[0] == KILLS:
            os._exit(1)
        if command.ids[0] == IDLES:
            return None
        if command.ids[0] == HANGS:
            time.sleep(600)
        request = command.request
        hashes = "with" if request.prefix_hashes else "no"
        # Past the scheduler's queued output, so that the line is in the log before the reply is out.
        os.write(1, f"started on rank {request.rank}, {hashes} hashes\n".encode())
        if command.ids[0] == FAILS:
            return self._send([Output(request.id, finish="error", error="its own fault")])
        # A salt for each rank gives each a cache of its own.
        return Start(replace(request, cache_salt=f"{request.rank} {request.cache_salt}"), command.ids)


if __name__ == "__main__":
    load = engines.load
    engines.load = lambda settings: Odd(load(settings))
    main(sys.argv[sys.argv.index("scheduler") :])
