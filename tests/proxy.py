"""TCP proxies on loopback between the peers of a fleet, to cut, throttle and count."""

import asyncio
import contextlib
import math
import time

from tests.helpers import edit_config


class Proxy:
    """Carries the connections that one peer opens to another."""

    def __init__(self, target):
        self.target = target
        self.flowing = asyncio.Event()  # cleared, it swallows everything without a word
        self.flowing.set()
        self.bytes_per_s = math.inf
        self.reset_after_bytes = math.inf  # on one connection, once
        self.mute_after_bytes = math.inf  # then the answers are lost, on one connection, once
        self.forget_after_s = math.inf  # of idleness, as a NAT does
        self.forwarded_bytes = 0

    async def serve(self, reader, writer):
        muted = False
        writers = [writer]

        async def pump(source, sink, forward):
            nonlocal muted
            carried, used_s = 0, time.monotonic()
            while data := await source.read(4096):
                if forward and time.monotonic() - used_s > self.forget_after_s:
                    continue
                used_s = time.monotonic()
                await self.flowing.wait()
                if forward:
                    carried += len(data)
                    self.forwarded_bytes += len(data)
                    if carried > self.reset_after_bytes:
                        self.reset_after_bytes = math.inf
                        return
                    if carried > self.mute_after_bytes:
                        self.mute_after_bytes, muted = math.inf, True
                    await asyncio.sleep(len(data) / self.bytes_per_s)
                if forward or not muted:
                    sink.write(data)
                    await sink.drain()

        with contextlib.suppress(OSError, asyncio.CancelledError):
            await self.flowing.wait()
            far_reader, far_writer = await asyncio.open_connection(*self.target.split(":"))
            writers.append(far_writer)
            pumps = [pump(reader, far_writer, True), pump(far_reader, writer, False)]
            tasks = [asyncio.create_task(each) for each in pumps]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        for each in writers:
            each.transport.abort()


async def proxy_every_link(fleet):
    """Returns the proxies by (caller, callee). Call it before the peers start."""
    proxies = {}
    for caller in fleet.everyone:
        addresses = list(fleet.addresses)
        for callee in set(fleet.everyone) - {caller}:
            proxy = proxies[caller, callee] = Proxy(fleet.addresses[callee])
            proxy.server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
            addresses[callee] = f"127.0.0.1:{proxy.server.sockets[0].getsockname()[1]}"

        def redirect(config, addresses=addresses):
            for member, address in zip(config["members"], addresses, strict=True):
                member["address"] = address

        edit_config(fleet.folders[caller], redirect)
    return proxies
