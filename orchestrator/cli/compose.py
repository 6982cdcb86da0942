"""The commands for Docker Compose. Each imports only what it needs."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import Flags, RunFile, say
from orchestrator.cli.settings_options import with_settings
from orchestrator.run_files import given_settings, load_settings

app = typer.Typer()


@app.command()
@with_settings
def compose(
    flags: Flags,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .yml file to write.")],
    run_file: RunFile = None,
    source: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A clone of rwpeer to build from, if none is found."),
    ] = None,
) -> None:
    """Write a Docker Compose file for a network, and an override that adds a GPU."""
    from orchestrator.compose.files import gpu_file, results_folder, write_compose_files
    from orchestrator.compose.source import find_source

    write_compose_files(out, given_settings(run_file, flags), find_source(source))
    print(out, gpu_file(out), sep="\n")
    say(
        f"`docker compose -f {shlex.quote(str(out))} up` trains, and leaves the model in "
        f"{results_folder(out)}. For a GPU, add `-f {shlex.quote(str(gpu_file(out)))}`."
    )


@app.command(hidden=True)
@with_settings
def set_up(flags: Flags) -> None:
    """What a Compose file's set-up service runs. A flag overrides the file's settings."""
    from orchestrator.compose import containers, set_up

    volumes_dir = containers.VOLUMES_DIR
    set_up.hand_over([*volumes_dir.iterdir(), containers.CACHE_DIR, containers.RESULTS_DIR])
    in_file = json.loads(os.environ.get(containers.SETTINGS_VARIABLE, "{}"))
    is_new = set_up.set_up(volumes_dir, load_settings(None, in_file | flags))
    say("The keys and the data are ready." if is_new else "Already set up.")
