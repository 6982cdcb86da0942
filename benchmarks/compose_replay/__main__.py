"""Builds a Compose file's image and runs its network to the end, with one peer away for a while."""

import argparse
import json
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from benchmarks.compose_replay.image import Image, build
from benchmarks.compose_replay.service import Service
from benchmarks.namespaces import bridged_hosts
from orchestrator.compose import containers
from orchestrator.compose.containers import SET_UP_SERVICE
from peer.folder import OPERATOR

_POLL_S, _PATIENCE_S = 3, 1800
_STARTED_S = time.monotonic()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a Compose file and its overrides")
    parser.add_argument("--work", type=Path, required=True, help="for layers, volumes and logs")
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--share", action="append", default=[], type=Path, help="with the build")
    parser.add_argument("--cache", type=Path, help="a folder to copy into the cache volume")
    parser.add_argument("--stop", default="peer-7", help="the service to stop and start")
    given = parser.parse_args()

    files = [f"--file={file}" for file in given.files]
    text = subprocess.check_output(["docker-compose", *files, "config", "--format=json"], text=True)
    config = json.loads(text.replace("$$", "$"))  # it prints a literal `$` doubled
    (recipe,) = (own["build"] for own in config["services"].values() if "build" in own)
    arguments = recipe.get("args", {}) | dict(pair.split("=", 1) for pair in given.build_arg)
    work = given.work.resolve()
    image = build(work, Path(recipe["context"]), recipe["dockerfile"], arguments, given.share)
    added = subprocess.check_output(["du", "-smc", *image.layers[1:]], text=True).split()[-2]
    say(f"built; the image adds {added} MiB to its base")

    project = work / config["name"]
    shutil.rmtree(project, ignore_errors=True)
    (project / "volumes").mkdir(parents=True)
    if given.cache:
        cache = project / "volumes" / containers.CACHE_VOLUME
        subprocess.run(["cp", "-rLT", given.cache, cache], check=True)
        subprocess.run(["chown", "-R", image.user, *cache.iterdir()], check=True)
    with ExitStack() as cleanup:
        services = create(config["services"], image, project, cleanup)
        replay(services, services[given.stop])


def create(
    configs: dict[str, Any], image: Image, project: Path, cleanup: ExitStack
) -> dict[str, Service]:
    hosts = dict(zip(configs, cleanup.enter_context(bridged_hosts(len(configs))), strict=True))
    lines = ["127.0.0.1 localhost", *(f"{host.ip} {name}" for name, host in hosts.items())]
    (project / "hosts").write_text("\n".join(lines) + "\n")
    services = {name: Service(name, configs[name], image, hosts[name], project) for name in configs}
    for service in services.values():
        cleanup.callback(service.kill)
    return services


def up(services: dict[str, Service]) -> None:
    needs = {name: service.config.get("depends_on", {}) for name, service in services.items()}
    for name in TopologicalSorter(needs).static_order():
        for other, how in needs[name].items():
            assert how["condition"] == "service_completed_successfully"
            if services[other].process:
                assert services[other].wait() == 0, services[other].log.read_text()
                say(f"{other} is done: {services[other].log.read_text().splitlines()[-1]}")
        if not services[name].process:
            services[name].start()


def replay(services: dict[str, Service], absent: Service) -> None:
    members = [service for name, service in services.items() if name != SET_UP_SERVICE]
    operator = services[OPERATOR]
    peers = [member for member in members if member is not operator]
    witness = next(peer for peer in peers if peer is not absent)
    (results,) = (m.source for m in operator.mounts if m.target == str(containers.RESULTS_DIR))
    assert not any(results.iterdir()), f"{results} holds an earlier run"

    def status_when(peer: Service, holds: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        def answer() -> dict[str, Any]:
            done = peer.execute("rwpeer", "status", str(containers.PEER_DIR), "--json")
            return status if (status := json.loads(done.stdout or "{}")) and holds(status) else {}

        return dict(wait_for(answer, members))

    def check_result(folder: Path) -> None:
        wait_for((folder / "result.json").exists, members)
        result = json.loads((folder / "result.json").read_text())
        say(", ".join(f"{key} {result[key]}" for key in ("updates", "hops", "test_accuracy")))
        for peer in peers:
            status_when(peer, lambda s: s["model_sha256"] == result["model_sha256"])
        say(f"all peers have the model in {folder}: {sorted(p.name for p in folder.iterdir())}")

    def operate(command: str, *flags: str) -> None:
        done = operator.execute("rwpeer", command, str(containers.OPERATOR_DIR), *flags)
        assert done.returncode == 0, done.stderr
        say(done.stdout.splitlines()[0])

    up(services)
    status = status_when(witness, lambda s: s["updates"] >= s["total_updates"] / 5)
    assert absent.stop() == 0
    say(f"stopped {absent.name} at {status['updates']} updates")
    goal = status["updates"] + status["total_updates"] / 5
    status = status_when(witness, lambda s: s["down"] and s["updates"] >= goal)
    assert status["state"] == "running", "the run is too short to start a peer on the way"
    say(f"`up` again at {status['updates']} updates, with {status['down']} down")
    up(services)
    status = status_when(witness, lambda s: not s["down"])
    say(f"{absent.name} is back at {status['updates']} updates")
    check_result(results)

    assert all(member.is_healthy() for member in members)
    (port,) = operator.config["ports"]
    page = f"http://{OPERATOR}:{port['target']}/"
    fetch = f"import urllib.request as r; r.urlopen('{page}')"
    assert witness.execute("python", "-c", fetch).returncode == 0
    say(f"every health check passes, and {page} answers")

    operate("start", "--task=digits", "--updates=1000000")
    status_when(witness, lambda s: s["run"] == 2 and s["updates"])
    operate("stop")
    check_result(results / "run-2")
    say(f"stopped, with the exit statuses {sorted({member.stop() for member in members})}")


def wait_for(condition: Callable[[], Any], members: Iterable[Service]) -> Any:
    deadline_s = time.monotonic() + _PATIENCE_S
    while True:
        for member in members:  # a restart would hide a fault
            assert not member.process or member.process.poll() is None, member.log.read_text()
        if value := condition():
            return value
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(_POLL_S)


def say(text: str) -> None:
    print(f"{time.monotonic() - _STARTED_S:5.0f} s  {text}", flush=True)


if __name__ == "__main__":
    main()
