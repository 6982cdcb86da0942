"""Hosts in network namespaces, joined by a router that delays and drops their IP packets.

It runs here, on TUN devices, since many kernels lack netem. It needs root and iproute2.
"""

import asyncio
import fcntl
import ipaddress
import os
import random
import struct
from contextlib import ExitStack

from benchmarks.namespaces import NetworkHost, ip, namespace

_TUNSETIFF, _IFF_TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MAX_PACKET_BYTES = 2**16


class LossyLinks(ExitStack):
    def __init__(self, delay_s: float, loss: float) -> None:
        """Both hold for each direction."""
        super().__init__()
        self._delay_s, self._loss, self._chance = delay_s, loss, random.Random(0)
        self._devices: dict[bytes, int] = {}
        self.packets = self.dropped = 0

    def host(self, number: int) -> NetworkHost:
        """At 10.77.0.NUMBER and fd77::NUMBER."""
        host = NetworkHost(self.enter_context(namespace(str(number))), f"10.77.0.{number}")
        device, name = os.open("/dev/net/tun", os.O_RDWR), f"rwp{os.getpid()}-{number}"
        self.callback(os.close, device)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _IFF_TUN_WITHOUT_HEADER))
        ip(f"link set {name} netns {host.namespace} up")
        for address in (f"{host.ip}/24", f"fd77::{number}/64"):
            ip(f"-n {host.namespace} address add {address} dev {name}")
            self._devices[ipaddress.ip_interface(address).ip.packed] = device
        loop = asyncio.get_running_loop()
        loop.add_reader(device, self._route, device)
        self.callback(loop.remove_reader, device)
        self.callback(self._devices.clear)
        return host

    def _route(self, device: int) -> None:
        packet = os.read(device, _MAX_PACKET_BYTES)
        destination = packet[16:20] if packet[0] >> 4 == 4 else packet[24:40]
        if destination in self._devices:
            is_lost = self._chance.random() < self._loss
            self.packets, self.dropped = self.packets + 1, self.dropped + is_lost
            if not is_lost:
                asyncio.get_running_loop().call_later(
                    self._delay_s, self._land, destination, packet
                )

    def _land(self, destination: bytes, packet: bytes) -> None:
        if destination in self._devices:  # unless the links have closed meanwhile
            os.write(self._devices[destination], packet)
