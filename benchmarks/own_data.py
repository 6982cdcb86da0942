"""The examples beside central Adam, a very large payload, and the cost of ten times the data."""

import asyncio
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import typer

from benchmarks.central_adam import CentralAdam
from benchmarks.fleet import Fleet
from benchmarks.protocol_costs import TASK
from peer.learning.learner import Learner
from peer.learning.memory import tune_allocator
from peer.protocol.events import Visit
from peer.protocol.status import Status
from peer.settings import parse_settings
from peer.tasks.task import Task
from peer.text_files import read_toml

EXAMPLES = Path(__file__).parents[1] / "examples"
_LARGE_BYTES = 2**31 + 2**26
app = typer.Typer()


def _beside_adam(
    example: str, fill: Callable[[int, Path], object], rates: tuple[float, ...], **changes: Any
) -> None:
    """`fill` puts a host's data at the path."""
    settings: dict[str, Any] = read_toml(EXAMPLES / example / "run.toml") | {
        "data": "own",
        "partition": "none",
    }
    settings |= {"peers": 3} | changes
    with tempfile.TemporaryDirectory() as root, Fleet(Path(root, "net"), **settings) as fleet:
        for folder in fleet.folders:
            fill(folder.me, folder.path / "own")
        fleet.start()
        final = asyncio.run(_tested(fleet))
        fleet.kill(*fleet.everyone)
        about = f"{final['bytes_sent'] // final['hops']:,} bytes a hop; {final['troubles']}"
        print(f"{example} {changes}: {final['metrics']['overall']}; {about}", flush=True)
        tune_allocator()
        central = CentralAdam(fleet.folders, json.dumps(final["schema"]).encode())
        for rate in rates:
            print(f"  Adam at {rate:g}: {central.run(rate)}", flush=True)


async def _tested(fleet: Fleet) -> Status:
    return await fleet.until(0, lambda s: len(s["metrics"]["peers"]) == 3, timeout_s=7200)


@app.command()
def sensors() -> None:
    with tempfile.TemporaryDirectory() as made:
        subprocess.run([sys.executable, EXAMPLES / "sensors/make_data.py", made], check=True)
        files = [Path(made, f"{host}.csv") for host in ("gateway", "pump-house", "roof")]
        _beside_adam("sensors", lambda host, own: own.symlink_to(files[host]), (1e-3, 3e-3, 1e-2))


def _link_photos(cifar: Path, own: Path, first: int, count: int, classes: int = 10) -> None:
    for folder in sorted((cifar / "cifar10/train").iterdir())[:classes]:
        (own / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[first : first + count]:
            (own / folder.name / file.name).symlink_to(file.absolute())


@app.command()
def photos(cifar: Path, freeze: bool = False) -> None:
    """From the ImageNet weights of Wightman et al. (2021). The second host lacks two classes."""
    from huggingface_hub import hf_hub_download

    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    parts = [(0, 600), (600, 400, 8), (1000, 100)]
    _beside_adam(
        "photos",
        lambda host, own: _link_photos(cifar, own, *parts[host]),
        (3e-3, 1e-2, 3e-2) if freeze else (3e-4, 1e-3, 3e-3),
        weights=weights,
        freeze=freeze,
        holdout=0.3,
    )


@app.command()
def language() -> None:
    """Each host has a third of the Python documentation that comes with the interpreter."""

    def fill(host: int, own: Path) -> None:
        own.mkdir()
        texts = sorted(set(topics.values()))[host::3]
        (own / "text.txt").write_text(" ".join(" ".join(texts).split()), "utf-8")

    task = str(EXAMPLES / "language/language.py")
    _beside_adam("language", fill, (1e-4, 3e-4, 1e-3), task=task)


@app.command()
def large() -> None:
    """Two peers without data hand a model of over 2 GiB on."""
    settings = {"task": str(TASK), "codec": "none"}
    with tempfile.TemporaryDirectory() as root, Fleet(Path(root, "net"), 2, **settings) as fleet:
        for folder in fleet.folders:
            (folder.path / "ballast").write_text(str(_LARGE_BYTES))
        fleet.switch("empty")
        fleet.start()
        arrived = asyncio.run(fleet.until(1, lambda status: status["hops"], timeout_s=600))
        fleet.kill(0, 1)
        stored = fleet.folders[1].store.load().copy
        print(f"{arrived['bytes_sent']:,} bytes sent, {stored and len(stored.weights):,} stored")


@app.command()
def scaling(cifar: Path) -> None:
    """Loading, and an update, at two sizes of a table and of a folder of images."""
    write = runpy.run_path(str(EXAMPLES / "sensors/make_data.py"))
    with tempfile.TemporaryDirectory() as root:
        for rows in (1000, 100_000, 1_000_000):  # the first pays for the imports
            file = Path(root, f"{rows}.csv")
            write["write"](file, min(rows, 20_000), write["STATES"], write["COLUMNS"], ";")
            header, _, body = file.read_text().partition("\n")
            file.write_text(f"{header}\n{body * max(1, rows // 20_000)}")
            _time(f"{rows:,} rows", 500, task="table", label="state", data=str(file))
        for count in (100, 5000, 50_000):
            _link_photos(cifar, own := Path(root, str(count)), 0, count // 10)
            small = {"weights": "none", "model": "squeezenet1_1", "image_size": 32}
            _time(f"{count:,} images", 50, task="images", data=str(own), **small)


def _time(what: str, updates: int, **values: Any) -> None:
    began_s, settings = time.perf_counter(), parse_settings(values)
    learner = Learner(Task(settings), settings, peers=1)
    learner.do_without_survey()
    loading_s = time.perf_counter() - began_s
    for steps in (1, updates):
        began_s = time.perf_counter()
        learner.visit(0, Visit(0, learner.first_copy(), b"", steps))
    update_ms = 1000 * (time.perf_counter() - began_s) / updates
    print(f"{what}: loaded in {loading_s:.2f} s, an update in {update_ms:.1f} ms", flush=True)


if __name__ == "__main__":
    app()
