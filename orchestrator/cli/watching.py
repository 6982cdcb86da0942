"""The commands that look at a live network."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import texts
from orchestrator.cli.arguments import AnyDir, AsJson, Via, say
from peer.addresses import LOOPBACK, checked
from peer.disk import write_durably
from peer.errors import UserError
from peer.folder import PeerFolder, any_folder
from peer.protocol.status import all_have_tested

_WATCH_S, _WATCH_PATIENCE_S = 1.0, 60.0

app = typer.Typer()


@app.command()
def status(
    peer_dir: AnyDir,
    as_json: AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Print each change, to the run's end.")
    ] = False,
    via: Via = None,
) -> None:
    """Ask a peer how the whole network stands."""
    import asyncio

    from peer.transport.remote import ask_status

    shown = None
    while True:
        # Read anew each time: the members and this peer's key may change meanwhile.
        answer = asyncio.run(ask_status(any_folder(peer_dir), _WATCH_PATIENCE_S * watch, via))
        text = json.dumps(answer) if as_json else texts.status_text(answer) + "\n" * watch
        if text != shown:
            print(shown := text, flush=True)
        if not watch or (answer["state"] in ("finished", "removed") and all_have_tested(answer)):
            return
        time.sleep(_WATCH_S)


@app.command()
def dashboard(
    peer_dir: AnyDir,
    listen: Annotated[
        str, typer.Option(metavar="[HOST:]PORT", help="Anyone who reaches it sees the page.")
    ] = f"{LOOPBACK}:8600",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep each run's model and result here.")
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the curves for TensorBoard.")
    ] = None,
    via: Via = None,
) -> None:
    """Serve a live page: the graph, the model on it, who is down, and the curves."""
    import asyncio

    from orchestrator.operating.console import open_operators
    from orchestrator.watching.dashboard import Dashboard
    from orchestrator.watching.follower import Follower
    from peer.serve import check_port

    folder = open_operators(peer_dir) if out else any_folder(peer_dir)
    check_port(address := checked(listen, LOOPBACK))
    if out:
        out.mkdir(parents=True, exist_ok=True)
    asyncio.run(Dashboard(Follower(folder, via), say).run(address, out, tensorboard))


@app.command()
def export(
    peer_dir: AnyDir,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
    run: Annotated[
        int | None, typer.Option(min=1, max=2**31, metavar="N", help="An earlier run's number.")
    ] = None,
) -> None:
    """Write the newest model on a peer's disk, whether or not its daemon runs.

    With the operator's folder, fetch it from the network.
    """
    folder = any_folder(peer_dir)
    if out.is_dir():
        raise UserError(f"{out} is a folder. --out takes a file, such as model.safetensors.")
    if isinstance(folder, PeerFolder):
        from peer.stored_models import stored_model

        model = stored_model(folder, run or 0)
        about, content = model.about, model.file_content()
    else:
        import asyncio

        from orchestrator.operating.fetching import fetch_model

        about, content = asyncio.run(fetch_model(folder, run or 0))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_durably(out, content)
    print(f"Wrote {about} to {out}.")
