"""What several commands take, and how they speak."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

Flags = dict[str, Any]
RunFile = Annotated[
    Path | None, typer.Argument(metavar="RUN.toml", help="Settings. A flag overrides the file.")
]
PeerDir = Annotated[Path, typer.Argument(metavar="PEER_DIR", help="A folder that `init` wrote.")]
AnyDir = Annotated[
    Path, typer.Argument(metavar="PEER_DIR", help="A peer's folder, or the operator's.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Via = Annotated[str | None, typer.Option(metavar="NAME", help="The member to call.")]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
