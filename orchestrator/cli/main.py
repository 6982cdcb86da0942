"""The `rwpeer` command. Each subcommand imports only what it needs: torch takes seconds."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli import compose, operating, research, texts, watching
from orchestrator.cli.arguments import AsJson, Flags, PeerDir, RunFile, say
from orchestrator.cli.settings_options import with_settings
from orchestrator.run_files import load_settings
from peer.addresses import LOOPBACK, checked
from peer.errors import RunError, UserError
from peer.logs import LogFormat

DEFAULT_BASE_PORT = 7600

app = typer.Typer(
    help="Train one model across hosts by random walk, with no server and no pooled data.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)

OutFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="For the model and results: runs/TASK-ID if not given."),
]
TensorBoard = Annotated[
    bool, typer.Option("--tensorboard", help="Write the curves into DIR/tensorboard too.")
]


@app.command()
@with_settings
def run(
    flags: Flags, run_file: RunFile = None, out: OutFolder = None, tensorboard: TensorBoard = False
) -> None:
    """Train with real daemons on this machine. The same command on the same folder resumes."""
    _train("run", run_file, flags, out, tensorboard)


@app.command()
@with_settings
def simulate(
    flags: Flags, run_file: RunFile = None, out: OutFolder = None, tensorboard: TensorBoard = False
) -> None:
    """The same run in one process, without sockets. It resumes too."""
    _train("simulate", run_file, flags, out, tensorboard)


def _train(
    command: str, run_file: Path | None, flags: Flags, out: Path | None, tensorboard: bool
) -> None:
    from orchestrator.run_folder import MODEL_FILE, PEERS_FOLDER, Plan, RunFolder
    from orchestrator.watching.tensorboard import Curves

    plan = Plan.make(command, load_settings(run_file, flags))
    folder = RunFolder(out or plan.default_folder, plan)
    curves = Curves(folder.path / "tensorboard") if tensorboard else None
    result = folder.result()
    if result is not None and not (folder.path / MODEL_FILE).exists():
        restore = f" `rwpeer export` on a folder in {folder.path / PEERS_FOLDER} restores it."
        raise UserError(
            f"{folder.path} holds this run, finished, but no longer its {MODEL_FILE}."
            + (restore if command == "run" else " Give another --out folder.")
        )
    if result is not None:
        say(f"{folder.path} already holds this run, finished.")
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        say(f"Loading {Path(plan.settings.task).name} for {len(plan.graph)} peers: {folder.path}")
        from orchestrator.cli.progress import progress_display
        from orchestrator.experiment import Experiment

        if command == "run":
            from orchestrator.launcher import launch as train
        else:
            from orchestrator.simulation import simulate as train
        try:
            with progress_display(plan.settings.updates) as display:
                result = Experiment(folder, display, curves).conduct(train)
        except KeyboardInterrupt:
            say(f"Stopped. The same command {'resumes' if plan.resumes else 'starts over'}.")
            raise typer.Exit(130) from None
    print(texts.summary(result, folder.path / MODEL_FILE))


@app.command()
@with_settings
def init(
    flags: Flags,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    run_file: RunFile = None,
    hosts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="`name host:port [listen]` lines.")
    ] = None,
    later_task: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A further task file, for `start`. Repeatable."),
    ] = None,
    base_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The first loopback port, without --hosts.")
    ] = DEFAULT_BASE_PORT,
) -> None:
    """Write one self-contained folder per peer, to copy to its host."""
    from orchestrator.hosts import read_hosts
    from orchestrator.provisioning import init_network

    settings = load_settings(run_file, flags, for_hosts=hosts is not None)
    addresses, listens = read_hosts(hosts) if hosts else (None, None)
    peers = init_network(folder, settings, addresses, base_port, listens, later_task or ())
    for peer, member in zip(peers, peers[0].config.members, strict=True):
        print(f"{peer.path}  {member.address}")
    say(
        "Start each peer on its host with `rwpeer serve PEER_DIR`. "
        f"Keep {folder / 'operator'} to yourself: its key steers the network."
    )


@app.command()
def serve(
    peer_dir: PeerDir,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            envvar="RWPEER_METRICS",
            help="Serve Prometheus metrics there. A port alone is on loopback.",
        ),
    ] = None,
    log_format: Annotated[
        LogFormat, typer.Option(envvar="RWPEER_LOG_FORMAT", help="json is one object a line.")
    ] = "text",
) -> None:
    """Run one peer's daemon. It stays up after the run ends."""
    from peer import serve

    serve.serve(peer_dir, metrics and checked(metrics, LOOPBACK), log_format)


@app.command()
def check(peer_dir: PeerDir) -> None:
    """Try a peer's folder before a run depends on it: keys, data, neighbours and one update."""
    from peer import check

    failed = False
    for finding in check.check(peer_dir):
        print(f"{'ok' if finding.ok else 'FAILED':6} {finding.topic}: {finding.text}", flush=True)
        failed |= not finding.ok
    raise typer.Exit(2 if failed else 0)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="From `table` or `images`.")],
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="A CSV file; or images and folders.")
    ],
    decimal_mark: Annotated[
        Literal["auto", "point", "comma"], typer.Option(help="As in 1.5 or 1,5.")
    ] = "auto",
) -> None:
    """Label new rows or images, and print the labels as CSV."""
    from orchestrator.csv_output import write_csv
    from peer import predict

    skipped: list[str] = []
    write_csv(predict.predict(model, inputs, decimal_mark, skipped.append), sys.stdout)
    if skipped:
        raise UserError("\n".join(skipped))


@app.command()
@with_settings
def topology(
    flags: Flags,
    run_file: RunFile = None,
    as_json: AsJson = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it: .png, .svg, .pdf.")
    ] = None,
) -> None:
    """Print the graph, its transition matrix and its λ."""
    from orchestrator import topology as graphs
    from orchestrator.plot import plot_graph

    settings = load_settings(run_file, flags)
    graph = graphs.build_graph(settings)
    stationary, second = (
        graphs.stationary_distribution(graph).tolist(),
        graphs.second_eigenvalue(graph),
    )
    if plot:
        plot_graph(graph, Path(settings.topology).name, second, plot)
    if as_json:
        matrix = graphs.transition_matrix(graph).tolist()
        about = {"peers": graph.names, "matrix": matrix, "stationary": stationary, "lambda": second}
        print(json.dumps(about))
    else:
        print(texts.topology_text(graph, stationary, second))


app.add_typer(research.app)
app.add_typer(watching.app)
app.add_typer(compose.app)
app.add_typer(operating.app)


def main() -> None:
    try:
        app()
    except (UserError, RunError) as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except OSError as error:
        say(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")
        sys.exit(2)
