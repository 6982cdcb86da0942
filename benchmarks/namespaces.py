"""Hosts in network namespaces of their own, on one bridge. Needs root and iproute2."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple


class NetworkHost(NamedTuple):
    namespace: str
    ip: str

    def command(self, *words: object) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@contextmanager
def namespace(name: str) -> Iterator[str]:
    name = f"rwpeer-{os.getpid()}-{name}"
    ip(f"netns add {name}")
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        ip(f"netns delete {name}")


@contextmanager
def bridged_hosts(count: int) -> Iterator[list[NetworkHost]]:
    """The bridge has a namespace too, so nothing touches the machine's own network."""
    with ExitStack() as cleanup:
        switch = cleanup.enter_context(namespace("switch"))
        ip(f"-n {switch} link add bridge0 up type bridge")
        hosts = []
        for index in range(count):
            host = NetworkHost(cleanup.enter_context(namespace(str(index))), f"10.77.0.{index + 1}")
            ip(f"-n {switch} link add port{index} type veth peer name eth0 netns {host.namespace}")
            ip(f"-n {switch} link set port{index} master bridge0 up")
            ip(f"-n {host.namespace} address add {host.ip}/24 dev eth0")
            ip(f"-n {host.namespace} link set eth0 up")
            hosts.append(host)
        yield hosts
