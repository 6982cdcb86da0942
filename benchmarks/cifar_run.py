"""Twenty daemons train ResNet-20, beside plain PyTorch before and after them."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import typer

RWPEER = Path(sys.executable).with_name("rwpeer")
_PLAIN_RUNS_EACH_SIDE = 3
_MEMORY_EVERY_S = 30


def plain_update_s() -> list[list[float]]:
    """Each in a process of its own: the allocator's luck moves the time by a fifth."""
    command = [sys.executable, "-m", "benchmarks.plain_pytorch"]
    outputs = [subprocess.check_output(command) for _ in range(_PLAIN_RUNS_EACH_SIDE)]
    return [[float(word) for word in output.split()] for output in outputs]


def memory_bytes(root: psutil.Process) -> int:
    """The proportional set size, in which a shared page counts once."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(process.memory_full_info().pss for process in (root, *root.children()))
    return 0


def main(data: Path, updates: int = 4000) -> None:
    plain_s = plain_update_s()
    with tempfile.TemporaryDirectory() as out:
        settings = "--task cifar10 --topology ring --peers 20 --algorithm localized-sam"
        command = [str(RWPEER), "run", *settings.split(), f"--updates={updates}", f"--data={data}"]
        metrics, started_s, peak_bytes = Path(out, "metrics.jsonl"), time.monotonic(), 0
        run = psutil.Popen([*command, "--out", out])
        while run.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.1)
        first_visit_s = time.monotonic() - started_s
        while run.poll() is None:
            peak_bytes = max(peak_bytes, memory_bytes(run))
            with contextlib.suppress(psutil.TimeoutExpired):
                run.wait(_MEMORY_EVERY_S)
        wall_s = time.monotonic() - started_s
        result = json.loads(Path(out, "result.json").read_text())
    plain_s += plain_update_s()
    update_s = result["seconds"] / updates
    print(f"test accuracy       {result['test_accuracy']:.2%}")
    print(f"bytes sent          {result['bytes_sent']:,} in {result['hops']} hops")
    print(f"first visit done    {first_visit_s:.1f} s after the command")
    print(f"whole command       {wall_s:.0f} s")
    print(f"peak memory         {peak_bytes / 2**30:.2f} GiB")
    print(f"per update          {1000 * update_s:.0f} ms, with hops and evaluations")
    for label, times_s in zip(
        ("plain PyTorch", "the same, no data"), zip(*plain_s, strict=True), strict=True
    ):
        each = ", ".join(f"{1000 * time_s:.0f}" for time_s in sorted(times_s))
        ratio = statistics.median(times_s) / update_s
        print(f"{label:19} {each} ms: the median is {ratio:.2f} times ours")
    print(result["hardware"], result["versions"])


if __name__ == "__main__":
    typer.run(main)
