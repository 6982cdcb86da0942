"""`rwpeer dashboard`: follows a network, and feeds the page, the log and the files asked for."""

import asyncio
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from orchestrator.watching.follower import Follower
from orchestrator.watching.results import Keeper
from orchestrator.watching.snapshot import snapshot
from orchestrator.watching.tensorboard import Curves
from orchestrator.watching.web import serve_page

_REDRAW_S = 0.25
_LOG_LINE_S = 10.0
_RECORDS_LAG_S = 3.0  # for those of all peers to come in
_ANSWER_S = 10


class Dashboard:
    def __init__(self, follower: Follower, say: Callable[[str], None]) -> None:
        self._follower, self._say = follower, say
        self._state, self._state_s = snapshot(follower), time.monotonic()

    async def run(self, address: str, out: Path | None, tensorboard: Path | None) -> None:
        loop = asyncio.get_running_loop()

        async def state_json() -> bytes:
            return json.dumps(self._fresh_state()).encode()

        serve_page(
            address, lambda: asyncio.run_coroutine_threadsafe(state_json(), loop).result(_ANSWER_S)
        )
        self._say(f"The dashboard is at http://{address}/")
        work = [self._follower.run(), self._log()]
        work += [Keeper(self._follower, out, self._say).run()] if out else []
        work += [self._keep_curves(tensorboard)] if tensorboard else []
        await asyncio.gather(*work)

    def _fresh_state(self) -> dict[str, Any]:
        if time.monotonic() > self._state_s + _REDRAW_S:
            self._state, self._state_s = snapshot(self._follower), time.monotonic()
        return self._state

    async def _log(self) -> None:
        shown, shown_s, phase = "", 0.0, None
        while True:
            await asyncio.sleep(1)
            status = self._follower.status
            turned = phase != (phase := status and (status["run"], status["state"]))
            is_due = turned or time.monotonic() > shown_s + _LOG_LINE_S
            if is_due and shown != (shown := _line(self._fresh_state())):
                self._say(shown)
                shown_s = time.monotonic()

    async def _keep_curves(self, folder: Path) -> None:
        curves: dict[int, Curves] = {}
        while True:
            number = self._follower.folder.config.run_number
            if number not in curves:
                curves[number] = Curves(folder / f"run-{number}")
            await asyncio.sleep(_RECORDS_LAG_S)
            if number == self._follower.folder.config.run_number:
                curves[number].add(self._follower.of_kind("visit", "evaluation"))


def _line(state: dict[str, Any]) -> str:
    if state["silence"] or not (status := state["status"]):
        return state["silence"] or "No peer has answered yet."
    parts = [f"run {state['run']} {status['state']}"]
    parts.append(f"{state['updates']}/{state['total_updates']} updates")
    parts += [f"at {state['holder']}"] if state["holder"] else []
    parts += [f"loss {loss:.3f}" for _, loss in state["curves"]["loss"][-1:]]
    for _, figure in state["curves"]["test"][-1:]:
        is_share = state["tested"] == "accuracy"
        parts.append(f"accuracy {figure:.1%}" if is_share else f"test loss {figure:.3f}")
    parts.append(f"{decimal(state['bytes_sent'])} sent")
    parts.append(f"{len(status['up'])} of {len(status['up']) + len(status['down'])} up")
    return "  ".join(parts + [f"({status['reason']})"] * bool(status["reason"]))
