"""One service of `docker-compose config`, run as an engine would run it."""

import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compose_replay.image import Image
from benchmarks.compose_replay.sandbox import Mount, in_root, with_environment
from benchmarks.namespaces import NetworkHost

_POLL_S = 0.01


class Service:
    def __init__(
        self, name: str, config: dict[str, Any], image: Image, host: NetworkHost, project: Path
    ) -> None:
        """`project` has the volumes, the hosts file, and a folder for each service."""
        self.name, self.config, self.host = name, config, host
        self._image, self._own = image, project / name
        self.log = project / f"{name}.log"
        self.mounts = [Mount(project / "hosts", "/etc/hosts", True)]
        for volume in config["volumes"]:
            is_named = volume["type"] == "volume"
            source = project / "volumes" / volume["source"] if is_named else Path(volume["source"])
            if is_named or volume["bind"].get("create_host_path", True):
                source.mkdir(parents=True, exist_ok=True)
            self.mounts.append(Mount(source, volume["target"], volume.get("read_only", False)))
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        init = ["tini", "--"] if self.config.get("init") else []
        entrypoint = self.config["entrypoint"] or self._image.entrypoint
        command = self._as_its_user(*init, *entrypoint, *self.config["command"])
        sandboxed = in_root(self._image.layers, self._own, self.mounts, command)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.host.command(*sandboxed), stdout=log, stderr=log)
        while self.process.poll() is None and not self._is_inside():
            time.sleep(_POLL_S)

    def wait(self, timeout_s: float | None = None) -> int:
        assert self.process
        status, self.process = self.process.wait(timeout_s), None
        return status

    def stop(self) -> int:
        """Raises where an engine would have to kill it."""
        self._first_process().send_signal(signal.SIGTERM)
        return self.wait(_seconds(self.config["stop_grace_period"]))

    def kill(self) -> None:
        if self.process:
            with suppress(psutil.NoSuchProcess, IndexError):
                self._first_process().kill()
            self.wait()

    def execute(self, *command: str, timeout_s: float = 300) -> subprocess.CompletedProcess[str]:
        enter = ["nsenter", f"--target={self._first_process().pid}", "--all", "--root", "--wd"]
        return subprocess.run(
            [*enter, *self._as_its_user(*command)],
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )

    def is_healthy(self) -> bool:
        check = self.config["healthcheck"]
        return not self.execute(*check["test"][1:], timeout_s=_seconds(check["timeout"])).returncode

    def _is_inside(self) -> bool:
        with suppress(psutil.NoSuchProcess, IndexError):
            return self._first_process().name() not in ("unshare", "sh", "chroot")
        return False

    def _first_process(self) -> psutil.Process:
        assert self.process
        return psutil.Process(self.process.pid).children()[0]

    def _as_its_user(self, *command: str) -> list[str]:
        user, group = self.config.get("user", self._image.user).split(":")
        changes = [f"-{name}" for name in self.config["cap_drop"]]
        changes += [f"+{name}" for name in self.config.get("cap_add", [])]
        rights = [f"--reuid={user}", f"--regid={group}", "--clear-groups", "--inh-caps=-all"]
        rights += [f"--bounding-set={','.join(changes).lower()}"]
        rights += ["--no-new-privs"] * ("no-new-privileges:true" in self.config["security_opt"])
        environment = self._image.environment | self.config.get("environment", {})
        return [*with_environment(environment, self._image.folder), "setpriv", *rights, *command]


def _seconds(duration: str) -> int:
    units_s = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units_s[unit] for count, unit in re.findall(r"(\d+)(\w)", duration))
