"""`rwpeer run`: real daemons on this machine's loopback, one process each.

The launcher only starts, watches and stops them. It starts neither gRPC nor CUDA while it may
still have to fork.
"""

import gc
import math
import multiprocessing
import shutil
import socket
import time
from contextlib import ExitStack
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from orchestrator.certificates import Authority
from orchestrator.experiment import Experiment, Outcome
from orchestrator.local_peer import LOG_FILE, run_local_peer
from orchestrator.provisioning import members_of, write_configs, write_keys
from orchestrator.run_folder import PEERS_FOLDER
from peer.addresses import LOOPBACK
from peer.charter import Charter
from peer.errors import RunError, UserError
from peer.folder import PeerFolder
from peer.history import Record
from peer.learning.memory import release_working_memory

_REFRESH_S = 0.2
_PATIENCE_TIMEOUTS = 6
_EXIT_S = 3
_TROUBLES_SHOWN = 5


def launch(experiment: Experiment) -> Outcome:
    with ExitStack() as cleanup:
        ports = [cleanup.enter_context(reserve_port()) for _ in experiment.plan.graph.names]
        launcher = _Launcher(experiment, _provision(experiment, ports))
        cleanup.callback(launcher.stop)
        return launcher.run()


def reserve_port() -> socket.socket:
    """Bound but not listening: the daemon can share it, and no outgoing connection takes it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((LOOPBACK, 0))
    return reservation


def _provision(experiment: Experiment, ports: list[socket.socket]) -> list[PeerFolder]:
    plan, run = experiment.plan, experiment.folder.run
    root = experiment.folder.path / PEERS_FOLDER
    if not root.exists():
        unfinished = root.with_name(f".{PEERS_FOLDER}.tmp")
        shutil.rmtree(unfinished, ignore_errors=True)
        write_keys(unfinished, Authority.create(run), plan.graph.names)
        unfinished.rename(root)
    addresses = [f"{LOOPBACK}:{port.getsockname()[1]}" for port in ports]
    return write_configs(
        root, Charter(run=run, settings=plan.settings, members=members_of(plan.graph, addresses))
    )


class _Launcher:
    def __init__(self, experiment: Experiment, folders: list[PeerFolder]) -> None:
        self._experiment, self._folders = experiment, folders
        self._statuses = experiment.tally.statuses
        self._outages = experiment.plan.outages
        self._patience_s = _PATIENCE_TIMEOUTS * experiment.plan.settings.failure_timeout_s
        self._processes: dict[int, BaseProcess] = {}
        self._lifeline, self._lifeline_end = multiprocessing.Pipe(duplex=False)
        self._troubles: dict[str, str] = {}
        # The walk waits for every peer, and an interrupted visit is done again however often,
        # so that the run ends where `simulate` does.
        self._rules = experiment.plan.settings.rules._replace(
            max_visit_restarts=None, wait_for_all=True
        )

    def run(self) -> Outcome:
        release_working_memory()
        gc.freeze()  # or each child's collector would write to, and so copy, the shared pages
        for peer in range(len(self._folders)):
            self._start(peer)
        self._wait_for_walk()
        self._rules = self._rules._replace(wait_for_all=False, start_timeout_s=0)
        self._follow_walk()
        for peer in set(range(len(self._folders))) - self._outages.for_good - self._died:
            self._start(peer)
        deadline_s = time.monotonic() + self._patience_s
        while not self._all_agree() and time.monotonic() < deadline_s:
            self._watch(_REFRESH_S / 4)
        troubles = self._all_troubles()
        self.stop()
        copies = (folder.store.load().copy for folder in self._folders)
        final = max(filter(None, copies), key=lambda copy: copy.journey.stamp)
        return Outcome(final, troubles)

    def stop(self) -> None:
        self._lifeline_end.close()
        deadline_s = time.monotonic() + _EXIT_S
        for peer, process in list(self._processes.items()):
            process.join(max(0, deadline_s - time.monotonic()))
            self._kill(peer)

    def _wait_for_walk(self) -> None:
        while all(status["state"] == "waiting" for status in self._live_statuses()):
            self._watch(_REFRESH_S / 4)
            if self._died:
                raise self._stuck()

    def _follow_walk(self) -> None:
        changes, began_s = self._outages.changes(), time.monotonic()
        change, alive_s = next(changes, None), began_s
        while not any(status["state"] == "finished" for status in self._live_statuses()):
            while change and began_s + change.at_s <= time.monotonic():
                (self._start if change.up else self._kill)(change.peer)
                change = next(changes, None)
            self._watch(
                min(_REFRESH_S, began_s + change.at_s - time.monotonic() if change else math.inf)
            )
            statuses = self._live_statuses()
            if any(status["state"] not in ("paused", "failed") for status in statuses):
                alive_s = time.monotonic()
            elif any(self._outages.cannot_mend(status, self._troubles) for status in statuses) or (
                time.monotonic() > alive_s + self._patience_s + self._outages.longest_wait_s
            ):
                raise self._stuck()

    def _stuck(self) -> RunError:
        statuses = sorted(
            self._live_statuses(), key=lambda s: (s["state"] != "failed", -len(s["up"]))
        )
        reason = statuses[0]["reason"] if statuses and len(statuses[0]["up"]) > 1 else None
        lines = [f"  {name}: {trouble}" for name, trouble in sorted(self._all_troubles().items())]
        logs = self._folders[0].path.with_name("*") / LOG_FILE
        return RunError(
            "\n".join(
                [
                    f"The run cannot go on: {reason or 'too few peers can work'}",
                    *lines[:_TROUBLES_SHOWN],
                ]
            )
            + f"\nThe logs are {logs}. The same command resumes the run."
        )

    def _all_troubles(self) -> dict[str, str]:
        told = {k: v for status in self._live_statuses() for k, v in status["troubles"].items()}
        return told | self._troubles

    def _all_agree(self) -> bool:
        finals = [status["final"] for status in self._live_statuses()]
        return len(finals) == len(self._processes) and all(final == finals[0] for final in finals)

    def _live_statuses(self) -> list[Record]:
        return list(self._statuses.values())

    @property
    def _died(self) -> set[int]:
        return {folder.me for folder in self._folders if folder.config.name in self._troubles}

    def _watch(self, timeout_s: float) -> None:
        ended = wait([process.sentinel for process in self._processes.values()], timeout_s)
        self._experiment.catch_up()
        for status in self._live_statuses():
            if status["state"] == "refused":
                raise UserError(status["reason"])
        for peer, process in list(self._processes.items()):
            if process.sentinel in ended:
                process.join()
                name = self._folders[peer].config.name
                self._troubles[name] = f"its daemon ended with status {process.exitcode}"
                self._kill(peer)

    def _start(self, peer: int) -> None:
        if peer not in self._processes:
            process = multiprocessing.get_context("fork").Process(target=self._become, args=(peer,))
            process.start()
            self._processes[peer] = process

    def _become(self, peer: int) -> None:
        self._lifeline_end.close()
        experiment = self._experiment
        run_local_peer(
            self._folders[peer], self._rules, experiment.learner, experiment.journal, self._lifeline
        )

    def _kill(self, peer: int) -> None:
        if process := self._processes.pop(peer, None):
            process.kill()
            process.join()
            process.close()
            self._experiment.catch_up()
            self._statuses.pop(self._folders[peer].config.name, None)
