"""The report's grouping, figures and page."""

import base64
import csv
import json
import shutil
from html import escape

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from orchestrator.report import tables
from orchestrator.report.curves import curves_of
from orchestrator.report.runs import Run, find_runs
from orchestrator.report.series import compare
from orchestrator.run_folder import Plan, as_lines
from peer.errors import UserError
from peer.settings import parse_settings
from tests.helpers import TINY_TASK, result_of, rwpeer

ODD_NAME = "=1+$x_$ <script>alert(1)</script>"


def made_up(folder=None, accuracy=0.5, **given):
    plan = Plan.make("simulate", parse_settings(given))
    result = {"settings": plan.settings.model_dump(mode="json"), "test_accuracy": accuracy}
    return Run(folder, result | {"visits": dict.fromkeys(plan.graph.names, 1)})


def test_series_are_named_by_what_sets_them_apart():
    methods = [
        {"algorithm": "rw-sgd"},
        {"algorithm": "rw-adam", "momentum": 0.5},
        {"algorithm": "localized-sam"},
        {"algorithm": "localized-sam", "local_steps": 9},
        {},
    ]
    runs = [
        made_up(task="cifar10", topology=topology, peers=6, seed=seed, updates=50, **method)
        for seed in (0, 1, 1)
        for topology in ("ring", "chord")
        for method in methods
    ]
    series, shared = compare(runs)
    assert shared == "cifar10, resnet20, 6 peers, updates = 50, batch_size = 128"
    assert [(each.scene, each.method, len(each.runs)) for each in series] == [
        (scene, method, 2)
        for scene in ("ring", "chord")
        for method in (
            *("rw-sgd", "rw-adam, momentum = 0.5", "localized-sam, local_steps = 5"),
            *("localized-sam, local_steps = 9", "localized-sam-tuned"),
        )
    ]


@pytest.mark.parametrize(
    "key, values",
    [
        ("task", ["/a/task.py", "/b/task.py"]),
        ("algorithm", ["/a/mine.py", "/b/mine.py"]),
        ("data", ["/a/data", None]),
        ("precision", ["auto", "float32"]),
        ("partition", ["uniform", "dirichlet:1"]),
    ],
)
def test_runs_that_differ_never_share_a_name(key, values):
    series, _ = compare(made_up(**{key: value}) for value in values)
    assert len({(each.scene, each.method) for each in series}) == 2


def test_the_published_accuracy_stands_beside_ours_on_cifar_10_alone():
    def rows(task):
        runs = [
            made_up(None, accuracy, task=task, algorithm="walkman", seed=seed, **graph)
            for graph in ({"peers": 20}, {"peers": 50, "topology": "expander"}, {"peers": 7})
            for seed, accuracy in enumerate((0.7, 0.8))
        ]
        return [list(map(str, row)) for row in tables.summaries(compare(runs).series)[0].rows]

    ours = "75.0 (70.0 to 80.0)"
    assert rows("cifar10") == [["walkman", ours, "78.2", ours, "84.8", ours]]
    assert rows("cifar100") == [["walkman", ours, ours, ours]]


def test_each_figure_has_its_summary_which_owns_up_to_missing_seeds():
    runs = [
        made_up(algorithm="rw-sgd", threads=1)._replace(planned_seeds=3, note="So it is."),
        made_up(None, 0.7, algorithm="rw-sgd", seed=1, offline_share=0),
        made_up(algorithm="walkman")._replace(figure="test_acuracy"),
        made_up(algorithm="fedavg")._replace(figure="bytes_sent"),
    ]
    runs[-1].result["bytes_sent"] = 2000
    accuracy, sent = tables.summaries(compare(runs).series)
    assert [[*map(str, row)] for row in (*accuracy.rows, *sent.rows)] == [
        ["rw-sgd", "60.0 (50.0 to 70.0)", "2 of 3"],
        ["walkman", "50.0", ""],
        ["fedavg", "2.0 kB"],
    ]
    assert accuracy.note.endswith("So it is. Some runs have no test_acuracy.")


def test_curves_line_up_seeds_whose_visits_end_at_other_updates(tmp_path):
    seeds = [[(10, 4.0), (20, 2.0), (40, 1.0)], [(5, 8.0), (15, 4.0), (30, None), (50, 2.0)]]
    for seed, visits in enumerate(seeds):
        (tmp_path / str(seed)).mkdir()
        records = [
            {"updates": at, "train_loss": loss, "bytes_sent": at * (seed + 1), "seconds": at}
            for at, loss in visits
        ]
        (tmp_path / str(seed) / "metrics.jsonl").write_bytes(as_lines(records))
    (series,), _ = compare(made_up(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    (curve,) = curves_of(series, ["train_loss", "test_loss"]).values()
    np.testing.assert_allclose(curve.y, [[4, 2, 1], [6, 3, 2]])
    np.testing.assert_allclose(curve.x["bytes_sent"], [15, 30, 60])


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """A sweep with a failing cell and a tuned one, and a run of daemons on an edge list."""
    root = tmp_path_factory.mktemp("report")
    (root / "broken.py").write_text("raise ValueError('<b>broken</b>')")
    (root / "edges").write_text("a b\nb c")
    (root / "sweep.toml").write_text(f"""
        title = "A <i>test</i>"
        task = "{TINY_TASK}"
        updates = 20
        seeds = 2
        [grid]
        algorithm = [
            {{name = "{ODD_NAME}", algorithm = "rw-sgd", published = "@9", tune.rho = [0, 1]}},
            "centralized", "broken.py",
        ]
    """)
    rwpeer("sweep", "sweep.toml", cwd=root, status=1)
    rwpeer("run", "--task", TINY_TASK, "--topology", "edges", "--updates", 20, cwd=root)
    done = rwpeer("report", "runs", "runs/sweep", "--out", "to/my #1.html", cwd=root)
    assert "Left out: 2" in done.stderr
    return root


@pytest.mark.xdist_group("report")
def test_the_tables_hold_the_runs_figures_and_names_stay_text(reported):
    with (reported / "to/my #1-files/runs.csv").open(encoding="utf-8-sig") as file:
        rows = {row["Method"]: row for row in csv.DictReader(file)}
    assert len(rows) == 3
    results = map(result_of, reported.glob("runs/sweep/cells/rw-sgd-seed[01]-*"))
    losses, row = sorted(result["test_loss"] for result in results), rows[f"'{ODD_NAME}"]
    ends = [float(row[f"Test loss{end}"]) for end in (", least", ", greatest", "")]
    assert ends == pytest.approx([*losses, sum(losses) / 2]) and losses[0] < losses[1]
    assert (row["Seeds"], row["Relative communication"]) == ("2", "0.95")
    assert "'@9" in (reported / "to/my #1-files/summary-test-accuracy.csv").read_text()
    page = (reported / "to/my #1.html").read_text()
    assert escape(ODD_NAME) in page and not any(tag in page for tag in ("<script", "<b>", "<i>"))
    svg = base64.b64decode(page.split("base64,")[1].split('"')[0]).decode()
    figures = ("Train loss", "Test loss", "Train accuracy, %", "Test accuracy, %")
    for label in (escape(ODD_NAME), *figures, "Bytes sent", "Seconds"):
        assert f"<!-- {label}" in svg


@pytest.mark.xdist_group("report")
@pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
def test_a_browser_shows_the_page_by_itself_and_finds_its_files(reported):
    alone, asked = shutil.copy(reported / "to/my #1.html", reported / "alone.html"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.goto(alone.as_uri())
        assert page.locator("h1").inner_text() == "A <i>test</i>"
        assert "<b>broken</b>" in page.locator("dd").first.inner_text()
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        links = page.evaluate("[...document.links].map(a => decodeURIComponent(a.pathname))")
    assert len(widths) == 4 and all(widths) and asked == [alone.as_uri()]
    files = {path.name: path for path in (reported / "to/my #1-files").iterdir()}
    assert {link.split("/my #1-files/")[1] for link in links if "-files/" in link} == files.keys()
    assert sum(path.read_bytes().startswith(b"%PDF") for path in files.values()) == 4


def test_what_is_no_run_is_named(tmp_path):
    with pytest.raises(UserError, match="nowhere is no folder"):
        find_runs([tmp_path / "nowhere"])
    with pytest.raises(UserError, match="holds no run or sweep"):
        find_runs([tmp_path])
    for name, content, cause in [
        ("result.json", {"format": 1}, "is damaged: it lacks"),
        ("sweep.json", {"format": 2}, "is in format 2, and this rwpeer reads format 1"),
        ("sweep.json", {"format": 1}, "is damaged"),
    ]:
        (tmp_path / name).write_text(json.dumps(content))
        with pytest.raises(UserError, match=cause):
            find_runs([tmp_path])
