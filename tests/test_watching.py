"""A live network through its page in a real browser, a real Prometheus, TensorBoard and logs."""

import asyncio
import json
import shutil
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress

import pytest
from playwright.async_api import async_playwright, expect
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orchestrator.watching.tensorboard import Curves
from peer.export import read_about
from tests.forked import Forked
from tests.helpers import eventually, records_of, result_of, running, rwpeer

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def get(url, **headers):
    """Nothing while nothing listens there."""
    with suppress(urllib.error.URLError, ConnectionError):
        try:
            return _DIRECT.open(urllib.request.Request(url, headers=headers)).read().decode()
        except urllib.error.HTTPError as error:
            return f"{error.code}"


def scalars(folder, tag):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


async def dashboard(fleet, request, *flags):
    address, log = fleet.spare_address(), fleet.root / "dashboard.log"
    port = address.rpartition(":")[2]
    request.addfinalizer(Forked(["dashboard", fleet.root, "--listen", port, *flags], log, log).kill)
    await eventually(lambda: get(f"http://{address}/"))
    return f"http://{address}/"


@needs("chromium")
async def test_the_page_follows_a_run(make_fleet, request):
    fleet = await running(make_fleet, 4, updates=200)
    url = await dashboard(fleet, request)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, asked, errors = await browser.new_page(), [], []
        page.on("request", lambda each: asked.append(each.url))
        page.on("pageerror", errors.append)
        page.on("console", errors.append)
        await page.goto(url)
        expect.set_options(timeout=30_000)
        await expect(page.locator("#model")).to_have_attribute("data-at", "peer-1")
        await expect(page.locator("#peers .up")).to_have_count(4)
        await expect(page.locator("#edges line")).to_have_count(4)

        task = fleet.folders[3].path / "tiny_task.py"
        task.write_text(task.read_text().replace("the sensor file", "<img src=x> the file"))
        fleet.kill(3)
        await expect(page.locator("#peers .down")).to_have_attribute("data-name", "peer-3")
        fleet.switch("raise", 3)
        fleet.start(3)
        await expect(page.locator("#peers .down")).to_have_count(0)
        fleet.switch("hold", 0)
        fleet.switch("hold", 1, on=False)
        await expect(page.locator("#model")).to_have_attribute("data-at", "peer-0")
        fleet.switch("hold", on=False)
        await expect(page.locator("#state")).to_have_text("finished")
        await expect(page.locator("#troubles")).to_contain_text("peer-3: ValueError: <img src=x>")
        await expect(page.locator("#updates")).to_have_text("200 of 200 updates")
        curve = await page.locator("#loss polyline").get_attribute("points")
        assert len(curve.split()) >= 30

        fleet.kill(*fleet.everyone)
        await expect(page.locator("#notice")).to_contain_text("does not answer")
        await browser.close()
    assert not errors
    assert {each.removeprefix(url) for each in asked} == {"", "page.css", "page.js", "state.json"}


async def test_the_dashboard_keeps_results_and_curves_and_only_answers_reads(
    make_fleet, request, tmp_path
):
    fleet, out = make_fleet(2, updates=50), tmp_path / "out"
    out.mkdir()
    (out / "model.safetensors").write_text("an older one")
    url = await dashboard(fleet, request, "--out", out, "--tensorboard", tmp_path / "curves")
    fleet.start()
    final = await fleet.finished()
    (result,) = await eventually(lambda: list(out.glob("run-1-*/result.json")))
    assert (out / "model.safetensors").read_text() == "an older one"
    kept = result_of(result.parent)
    about = read_about(result.with_name("model.safetensors"))
    assert kept["model_sha256"] == about["model_sha256"] == final["model_sha256"]
    assert (kept["hops"], kept["bytes_sent"]) == (9, final["bytes_sent"])
    assert kept["test_accuracy"] > 0.5
    losses = [(each["updates"], each["train_loss"]) for each in records_of(result.parent, "visit")]
    assert [updates for updates, _ in losses] == list(range(5, 51, 5))
    curves = tmp_path / "curves" / "run-1"
    await eventually(lambda: curves.exists() and scalars(curves, "train/loss")[-1] == losses[-1])
    assert get(url, Host="elsewhere.example") == "403"
    assert get(f"{url}../web.py") == "404"
    with pytest.raises(urllib.error.HTTPError, match="501"):
        _DIRECT.open(url, data=b"")


def test_simulate_writes_curves_for_tensorboard(tmp_path, task):
    rwpeer("simulate", "--task", task, "--updates", 48, "--tensorboard", "--out", tmp_path / "r")
    step, accuracy = scalars(tmp_path / "r/tensorboard", "test/accuracy")[-1]
    assert (step, accuracy) == (48, pytest.approx(result_of(tmp_path / "r")["test_accuracy"]))
    assert scalars(tmp_path / "r/tensorboard", "train/accuracy")[-1][0] == 48


def test_a_visit_done_again_does_not_cut_the_curve(tmp_path):
    visits = [
        {"kind": "visit", "updates": n, "train_loss": n, "bytes_sent": 0} for n in (1, 3, 2, 4)
    ]
    Curves(tmp_path).add(visits)
    assert scalars(tmp_path, "train/loss") == [(1, 1), (3, 3), (4, 4)]


@needs("prometheus")
async def test_prometheus_scrapes_a_peer_that_logs_json(make_fleet, request, tmp_path, monkeypatch):
    fleet = make_fleet(1, updates=30)
    metrics, web = fleet.spare_address(), fleet.spare_address()
    scrape = {"job_name": "rwpeer", "static_configs": [{"targets": [metrics]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=d", f"--web.listen-address={web}"]
    prometheus = subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL)
    request.addfinalizer(prometheus.kill)
    monkeypatch.setenv("RWPEER_METRICS", metrics.rpartition(":")[2])
    monkeypatch.setenv("RWPEER_LOG_FORMAT", "json")
    fleet.start()

    def value(query):
        answer = get(f"http://{web}/api/v1/query?query={urllib.parse.quote(query)}") or ""
        found = json.loads(answer)["data"]["result"] if answer.startswith("{") else []
        return found and float(found[0]["value"][1])

    accuracy = await eventually(lambda: value('rwpeer_test{metric="accuracy"}'))
    assert accuracy == (await fleet.status(0))["metrics"]["overall"]["accuracy"]
    queries = ['rwpeer_state{state="finished"}', "rwpeer_updates", "rwpeer_visits_total"]
    assert [await asyncio.to_thread(value, query) for query in queries] == [1, 30, 6]
    assert get(f"http://127.0.0.2:{metrics.rpartition(':')[2]}/metrics") is None

    lines = [json.loads(line) for line in fleet.log(0).splitlines()]
    visits = [line for line in lines if line.get("event") == "visit"]
    assert [(line["peer"], line["updates"]) for line in visits] == [
        ("peer-0", updates) for updates in range(5, 31, 5)
    ]


@needs("systemd-analyze")
def test_systemd_accepts_a_peers_unit(tmp_path):
    (tmp_path / "hosts").write_text("pump_2.north [2001:db8::5]:7600\n")
    rwpeer("init", tmp_path / "net", "--hosts", tmp_path / "hosts")
    (unit,) = tmp_path.glob("net/*/*.service")
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
