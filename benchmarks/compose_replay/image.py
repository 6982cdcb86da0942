"""Carries out a Dockerfile's steps on a minimal Debian. Each is a layer, kept for the next time."""

import hashlib
import json
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from benchmarks.compose_replay.sandbox import Mount, in_root, with_environment

_BASE_IMAGE = "python:3.14-slim"
_BASE_PACKAGES = "ca-certificates,tini"
_PYTHON = ["--channel=conda-forge", "--relocate-prefix=/usr/local", "python=3.14"]
_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")


@dataclass
class Image:
    layers: list[Path]
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": _PATH})
    user: str = "0:0"
    folder: str = "/"
    entrypoint: list[str] = field(default_factory=list)


def build(
    work: Path, context: Path, dockerfile: str, arguments: dict[str, str], shared: list[Path]
) -> Image:
    """RUN steps have this machine's network and certificates, and can read `shared`."""
    mounts = [Mount(p, str(p), True) for p in (Path("/etc/resolv.conf"), _CERTIFICATES, *shared)]
    stages: dict[str, Image] = {}
    declared: dict[str, str] = {}
    image = Image([])
    for line in (context / dockerfile).read_text().replace("\\\n", "").splitlines():
        if not line or line.startswith("#"):
            continue
        instruction, _, rest = line.partition(" ")
        variables = declared | image.environment
        match instruction, shlex.split(Template(rest).safe_substitute(variables)):
            case "FROM", [base, *alias] if base == _BASE_IMAGE:
                image = stages[alias[-1] if alias else ""] = Image([_base(work)])
                declared = {}
            case "ARG", [declaration]:
                name, _, default = declaration.partition("=")
                declared[name] = arguments.get(name, default)
            case "ENV", pairs:
                image.environment |= dict(pair.split("=", 1) for pair in pairs)
            case "RUN", _:
                environment = with_environment(variables | {"PIP_CERT": str(_CERTIFICATES)})
                _add_layer(image, work, mounts, [*environment, "sh", "-c", rest])
            case "COPY", [option, source, target] if option.startswith("--from="):
                stage = stages[option.removeprefix("--from=")]
                _copy_from_stage(image, work, stage, source, target)
            case "COPY", [*sources, target]:
                for source in sources:
                    _copy(image, work, context / source, target)
            case "USER", [user]:
                image.user = user
            case "WORKDIR", [folder]:
                image.folder = folder
            case "ENTRYPOINT", _:
                image.entrypoint = json.loads(rest)
            case "CMD", _:  # every service has its own
                pass
            case _:
                raise NotImplementedError(line)
    return image


def _base(work: Path) -> Path:
    if not (base := work / "base").exists():
        shutil.rmtree(partial := work / "base.partial", ignore_errors=True)
        options = ["--variant=minbase", f"--include={_BASE_PACKAGES}"]
        subprocess.run(["debootstrap", *options, "bookworm", partial], check=True)
        shutil.rmtree(prefix := partial / "usr/local")
        subprocess.run(["micromamba", "create", "-qy", "--prefix", prefix, *_PYTHON], check=True)
        partial.rename(base)
    return base


def _next_layer(image: Image, work: Path, *inputs: object) -> tuple[Path, Path | None]:
    """The step's folder, and an empty one to carry it out in, unless that has been done."""
    layer = work / "layers" / hashlib.sha256(repr((image.layers, inputs)).encode()).hexdigest()[:12]
    shutil.rmtree(partial := layer.with_suffix(".partial"), ignore_errors=True)
    return layer, None if layer.exists() else partial


def _add_layer(
    image: Image, work: Path, mounts: list[Mount], command: list[str], content: str = ""
) -> None:
    layer, partial = _next_layer(image, work, command, content)
    if partial:
        subprocess.run(in_root(image.layers, partial, mounts, command), check=True)
        partial.rename(layer)
    image.layers.append(layer / "files")


def _copy(image: Image, work: Path, source: Path, target: str) -> None:
    files = sorted(p for p in (source, *source.rglob("*")) if "__pycache__" not in p.parts)
    content = repr([(file.name, file.read_bytes()) for file in files if file.is_file()])
    inside = f"/mnt/{source.name}"
    script = 'mkdir -p "$2" && tar -cC "$0" --exclude __pycache__ "$1" | tar -xC "$2"'
    what = [inside, "."] if source.is_dir() else ["/mnt", source.name]
    command = ["sh", "-c", script, *what, target]
    _add_layer(image, work, [Mount(source, inside, True)], command, content)


def _copy_from_stage(image: Image, work: Path, stage: Image, source: str, target: str) -> None:
    layer, partial = _next_layer(image, work, stage.layers, source, target)
    if partial:
        (copy := partial / "copy" / target.lstrip("/")).mkdir(parents=True)
        command = ["cp", "-aT", source, "/mnt"]
        subprocess.run(
            in_root(stage.layers, partial, [Mount(copy, "/mnt", False)], command), check=True
        )
        partial.rename(layer)
    image.layers.append(layer / "copy")
