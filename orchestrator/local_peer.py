"""One daemon of `rwpeer run`, forked from the launcher so that all share torch and the data."""

import asyncio
import logging
import os
import signal
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

from orchestrator.journal import Journal
from peer.daemon import Daemon, Supervision
from peer.errors import UserError
from peer.folder import PeerFolder
from peer.host import Host
from peer.learning.learner import Learner
from peer.logs import log_as
from peer.protocol.node import Node
from peer.protocol.status import state_of, status_of
from peer.protocol.values import Rules
from peer.serve import lock_folder

LOG_FILE = "daemon.log"


def run_local_peer(
    folder: PeerFolder, rules: Rules, learner: Learner, journal: Journal, lifeline: Connection
) -> NoReturn:
    """Ends the moment that the launcher closes `lifeline` or dies.

    All peers see that at the same instant, so none takes another's exit for a fault and reroutes.
    The store is safe against an exit at any point.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with (folder.path / LOG_FILE).open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    log_as(folder.config.name)
    try:
        learner.data.start_workers()
        if learner.hardware.device.type == "cuda":  # starting it takes seconds: all do so at once
            learner.rehearse(folder.me)
        with lock_folder(folder.path):
            asyncio.new_event_loop().run_until_complete(
                _serve(folder, rules, learner, journal, lifeline)
            )
    except UserError as error:
        journal.write("status", peer=folder.config.name, state="refused", reason=str(error))
    except BaseException:
        logging.exception("the daemon ends on an internal error")
    os._exit(1)


async def _serve(
    folder: PeerFolder, rules: Rules, learner: Learner, journal: Journal, lifeline: Connection
) -> None:
    told: object = None

    def observe(node: Node) -> None:
        nonlocal told
        if lifeline.poll():
            os._exit(0)
        final = node.stamp if node.stamp.final else None
        begun = node.membership.roll_call > 0 or node.membership.lead.stamp.final
        state = state_of(node) if begun else "waiting"
        if told != (told := (state, final, node.membership.own.trouble)):
            journal.write("status", final=final, **dict(status_of(node), state=state, schema=None))

    asyncio.get_running_loop().add_reader(lifeline.fileno(), os._exit, 0)
    supervision = Supervision(rules, observe, journal.write)
    await Host(folder, partial(Daemon, learner=learner, supervision=supervision)).run()
