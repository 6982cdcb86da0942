"""`start` and `stop`."""

import hashlib
import shutil
from pathlib import Path
from typing import Any, get_args

import safetensors

from orchestrator.operating.console import Console
from orchestrator.operating.mending import edges_of, members_on
from orchestrator.provisioning import new_run_id, refuse_unless_for_hosts
from orchestrator.topology import build_graph
from peer.catalog import refuse_unused, unused_keys
from peer.charter import Charter, Imposed, Member, StartingWeights
from peer.errors import UserError
from peer.protocol.status import Status, all_have_tested
from peer.settings import (
    CODE_SETTINGS,
    HOSTS_OWN,
    NAMED_WEIGHTS,
    NAMES_OR_PATHS,
    SURVEYED_TASKS,
    Settings,
    parse_settings,
)

Values = dict[str, Any]
_OF_THE_GRAPH = ("topology", "transition", "shares")


def is_over(status: Status) -> bool:
    """Every peer within reach has the final model."""
    return status["state"] == "finished" and all_have_tested(status)


async def stop(console: Console) -> None:
    if not console.charter.stopped and console.status["state"] != "finished":
        await console.amend(console.signed(stopped=True))


async def start(console: Console, given: Values, patience_s: float) -> None:
    """`given` are changes to the last run's settings, with absolute paths."""
    last, given = console.charter, dict(given)
    weights = None if given.get("weights") in (None, *NAMED_WEIGHTS) else Path(given.pop("weights"))
    starting = weights and _starting_weights(weights)
    for key in given.keys() & CODE_SETTINGS:
        given[key] = _code_on_the_hosts(key, str(given[key]), console.folder.path)
    _next_run(last, given)  # a mistake need not wait
    state = console.status["state"]
    if state in ("running", "paused") and not last.stopped:
        raise UserError(f"Run {last.run_number} is {state}. End it first, with `rwpeer stop`.")
    if state in ("running", "finished") and not is_over(console.status):
        await console.wait_until(is_over, patience_s)  # so that every host can export it later
        await console.connect()
    settings, members = _next_run(last := console.charter, given)
    amended = console.signed(
        run=new_run_id(),
        run_number=last.run_number + 1,
        stopped=False,
        starting_weights=starting,
        data_for=last.data_for or last.settings.task,
        imposed=tuple(key for key in get_args(Imposed) if key in given or key in last.imposed),
        settings=settings,
        members=members,
    )
    if weights and amended.starting_weights and not amended.starting_weights.exists():
        shutil.copyfile(weights, unfinished := amended.path / ".start.tmp")
        unfinished.replace(amended.starting_weights)
    await console.amend(amended)


def _starting_weights(file: Path) -> StartingWeights:
    try:
        with file.open("rb") as opened, safetensors.safe_open(file, "np"):
            digest = hashlib.file_digest(opened, "sha256")
    except safetensors.SafetensorError:
        raise UserError(f"{file} is not a safetensors file. No other kind is sent.") from None
    return StartingWeights(sha256=digest.hexdigest(), size_bytes=file.stat().st_size)


def _code_on_the_hosts(key: str, task: str, operators: Path) -> str:
    if not task.endswith(".py"):
        return task
    named, kept = Path(task), operators / Path(task).name
    if not kept.is_file():
        known = ", ".join(
            [*NAMES_OR_PATHS[key], *sorted(file.name for file in operators.glob("*.py"))]
        )
        raise UserError(
            f"The hosts have no {key} {named.name}, and code is never sent. They have {known}. "
            f"Once it is in each host's folder, put it in {operators} too."
        )
    if named.is_file() and named.read_bytes() != kept.read_bytes():
        raise UserError(
            f"{named} is not the file that the hosts were given, and code is never sent. "
            f"Once it is in each host's folder, put it in {operators} too."
        )
    return named.name


def _next_run(last: Charter, given: Values) -> tuple[Settings, tuple[Member, ...]]:
    staying, before = last.staying, last.settings
    values = _chosen(before) | {"shares": before.shares and [each.share for each in staying]}
    stale = set(unused_keys(values | given))
    if given.get("algorithm", before.algorithm) != before.algorithm:
        stale |= {"learning_rate", "options"}
    if given.get("task", before.task) != before.task:
        stale.add("model")
    values = {key: value for key, value in values.items() if key not in stale}
    if given.get("task") in SURVEYED_TASKS:
        values["data"] = before.data or "data"  # each host goes by its own
    settings = parse_settings(values | given)
    refuse_unused(given, dict(settings))
    refuse_unless_for_hosts(settings)
    for key in (given.keys() & HOSTS_OWN) - set(get_args(Imposed)):
        if getattr(settings, key) != getattr(before, key):
            raise UserError(f"'{key}' is each host's own. It is set in the host's peer.toml.")
    edges, names = edges_of(staying), [member.name for member in staying]
    if settings.peers not in (None, len(names)):
        raise UserError(f"The network has {len(names)} members. `add` and `remove` change that.")
    if given.keys() & _OF_THE_GRAPH:
        graph = build_graph(settings, names)
        edges = {name: {names[i] for i in graph.successors[p]} for p, name in enumerate(names)}
        shares = graph.shares or [None] * len(names)
        staying = [m.model_copy(update={"share": s}) for m, s in zip(staying, shares, strict=True)]
    settings = settings.for_peers(len(names)).model_copy(update={"peers": len(names)})
    return settings, members_on(edges, staying, settings)


def _chosen(settings: Settings) -> Values:
    """What is not there by default. Defaults follow the task, the algorithm and the length."""
    values = settings.model_dump(exclude={"peers"})
    basis = {key: values[key] for key in ("task", "algorithm", "data", "label")}
    defaults = parse_settings(basis).model_dump()
    sized = parse_settings(basis | {"updates": settings.updates}).for_peers(settings.peers or 1)
    defaults["local_steps"] = sized.local_steps
    return basis | {key: value for key, value in values.items() if value != defaults[key]}
