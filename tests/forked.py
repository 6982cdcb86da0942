"""The command in a process of its own, forked from one that has done the slow imports."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

from benchmarks.fleet import RWPEER
from orchestrator.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["peer.daemon", "orchestrator.launcher", "orchestrator.simulation", "tests.forked"]
)


class Forked:
    """As much of `subprocess.Popen` as the tests use. The outputs are appended to files."""

    def __init__(self, arguments, stdout, stderr, cwd=None, limits=(), before=None):
        how = (arguments, stdout, stderr, cwd or Path.cwd(), dict(os.environ), limits, before)
        self._process = _CONTEXT.Process(target=_become, args=how)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            self.kill()
            raise TimeoutError(f"still running after {timeout} s")
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become(arguments, stdout, stderr, cwd, environment, limits, before):
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for kind, limit in limits:
        resource.setrlimit(kind, (limit, limit))
    if before:
        before()
    sys.argv = [RWPEER, *map(str, arguments)]
    main()
