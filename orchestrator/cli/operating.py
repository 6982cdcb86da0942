"""The operator's commands. Each hands a signed change to one peer, from which it spreads."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import texts
from orchestrator.cli.arguments import Flags, RunFile, Via, say
from orchestrator.cli.settings_options import with_settings
from orchestrator.run_files import given_settings
from peer.addresses import checked
from peer.errors import RunError, UserError

if TYPE_CHECKING:
    from orchestrator.operating.console import Console

app = typer.Typer()

NetworkDir = Annotated[
    Path, typer.Argument(metavar="DIR", help="The folder that `init` wrote, or its operator/.")
]
Name = Annotated[str, typer.Argument(metavar="NAME")]
Wait = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="For the outcome.")]
_WAIT_S = 120.0


def _operate(folder: Path, via: str | None, work: Callable[[Console], Awaitable[None]]) -> None:
    import asyncio

    from orchestrator.operating.console import Console
    from peer.serve import lock_folder

    async def connected() -> None:
        await console.connect()
        await work(console)

    console = Console(folder, via)
    with lock_folder(console.folder.path):
        asyncio.run(connected())


@app.command()
@with_settings
def start(
    flags: Flags,
    folder: NetworkDir,
    run_file: RunFile = None,
    via: Via = None,
    wait: Wait = _WAIT_S,
) -> None:
    """Start the next run. Settings that are not given stay as they were.

    `--weights FILE` sends a safetensors file to start from, for any task.
    """
    from orchestrator.operating import runs

    given = given_settings(run_file, flags, as_typed=["data"])

    async def work(console: Console) -> None:
        before = console.charter.settings
        await runs.start(console, given, wait)
        charter, name = console.charter, console.contact.member.name
        print(f"Started run {charter.run_number}{texts.changes(before, charter.settings)}.")
        has_loaded = await console.wait_until(lambda status: status["state"] != "loading", wait)
        if not has_loaded:
            say(f"{name} is still loading it. `rwpeer status {folder} --watch` follows it.")
        elif console.status["state"] == "failed":
            raise UserError(
                f"It fails at {name}: {console.status['reason']}\nThe hosts stay up for the next "
                "`rwpeer start`."
            )

    _operate(folder, via, work)


@app.command()
def stop(folder: NetworkDir, via: Via = None, wait: Wait = _WAIT_S) -> None:
    """End the run after the visit in progress. Every peer gets its model."""
    from orchestrator.operating import runs

    async def work(console: Console) -> None:
        await runs.stop(console)
        if not await console.wait_until(
            lambda status: runs.is_over(status) or not status["up"], wait
        ):
            say("The run is stopped, but not every peer has its last model yet.")
        print(texts.status_text(console.status))

    _operate(folder, via, work)


@app.command()
def add(
    folder: NetworkDir,
    name: Name,
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="Where others reach it.")],
    listen: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Where it listens, if elsewhere.")
    ] = None,
    neighbours: Annotated[
        str, typer.Option(metavar="A,B", help="Its edges. By default, the graph keeps its shape.")
    ] = "",
    share: Annotated[
        float | None, typer.Option(min=1e-9, max=1e9, help="Its weight in the visits: the mean.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For its folder: DIR/NAME.")
    ] = None,
    via: Via = None,
) -> None:
    """Take a host in, also during a run, and write its folder."""
    from orchestrator.hosts import listen_for
    from orchestrator.operating import members
    from orchestrator.tables import checked_name

    name, address = checked_name(name, "NAME"), checked(address)
    edges = neighbours.replace(",", " ").split()
    new = members.Newcomer(name, address, listen_for(address, listen), edges, share)

    async def work(console: Console) -> None:
        path = out or console.folder.path.resolve().parent / name
        await members.add(console, new, path)
        print(f"{path}  {address}")
        beside = ", ".join(sorted(console.charter.neighbours_of(name)))
        say(f"Added {name}, beside {beside}. Copy its folder to its host, and `rwpeer serve` it.")

    _operate(folder, via, work)


@app.command()
def remove(
    folder: NetworkDir,
    name: Name,
    wait: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="For it to hand on the model. 0 cuts it off."),
    ] = _WAIT_S,
    via: Via = None,
) -> None:
    """Take a host out, also during a run. Its certificate stops working."""
    from orchestrator.operating import members

    async def work(console: Console) -> None:
        had_gone = await members.remove(console, name, wait)
        print(f"Removed {name}." + " A visit that it was making is lost." * (not had_gone))

    _operate(folder, via, work)


@app.command()
def renew(
    folder: NetworkDir,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="All, if none is given.")
    ] = None,
    via: Via = None,
) -> None:
    """Give hosts new keys and certificates, also during a run. Their old ones stop working."""
    from orchestrator.operating import members

    async def work(console: Console) -> None:
        failures = await members.renew(console, names or [])
        asked = names or [member.name for member in console.charter.staying]
        if renewed := [name for name in asked if name not in failures]:
            print(f"Renewed {', '.join(renewed)}.")
        if failures:
            raise RunError("\n".join(["These keep their keys:", *map(str, failures.values())]))

    _operate(folder, via, work)
