"""Writes a report: one HTML page that needs nothing else, and beside it the PDF and CSV files."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure

from orchestrator.csv_output import write_csv
from orchestrator.report import figures, tables
from orchestrator.report.runs import Found
from orchestrator.report.series import Series, compare, grouped
from peer.errors import UserError


class Picture(NamedTuple):
    caption: str
    svg_base64: str
    file: str


def files_folder(out: Path) -> Path:
    return out.with_name(f"{out.stem}-files")


def write_report(found: Found, out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out takes an .html file, such as report.html, not {out}.")
    if not found.runs:
        what, why = found.missing[0]
        raise UserError(f"No run has finished yet. The first is {what}: {why}")
    series, shared = compare(found.runs)
    summaries = tables.summaries(series)
    shown = [tables.all_figures(series, "runs", "All figures")]
    if found.trials:
        note = "One seed, tested on held-out training data."
        shown.append(tables.all_figures(compare(found.trials).series, "tuning", "Tuning", note))
    (folder := files_folder(out)).mkdir(parents=True, exist_ok=True)
    for table in (*summaries, *shown):
        # The mark lets a spreadsheet know the encoding.
        with (folder / f"{table.name}.csv").open("w", encoding="utf-8-sig") as file:
            write_csv(table.for_csv(), file)
    with matplotlib.rc_context(figures.STYLE):
        sections = {
            scene: list(_pictures(lines, looks, folder, tables.file_name(f"{number} {scene}")))
            for number, (scene, lines, looks) in enumerate(_panels(series), 1)
        }
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        title="; ".join(dict.fromkeys(found.titles)) or "Runs",
        shared=shared,
        summaries=summaries,
        tables=shown,
        sections=sections,
        missing=found.missing,
        folder=folder.name,
        machines=sorted({_machine(each) for each in series}),
    )
    out.write_text(page, encoding="utf-8")


_Panel = tuple[str, dict[str, Series], dict[str, figures.Style]]


def _panels(series: list[Series]) -> list[_Panel]:
    """One for each scene. A single method has the scenes as its lines instead."""
    scenes, methods = grouped(series, lambda each: each.scene), [each.method for each in series]
    if len(set(methods)) == 1 and len(scenes) > 1:
        return [(methods[0], {each.scene: each for each in series}, figures.styles([*scenes]))]
    looks = figures.styles(methods)
    return [(scene, {s.method: s for s in group}, looks) for scene, group in scenes.items()]


def _pictures(
    lines: dict[str, Series], looks: dict[str, figures.Style], folder: Path, name: str
) -> Iterator[Picture]:
    caption = "Means over the seeds, shaded from the least to the greatest."
    yield _saved(figures.curves_figure(lines, looks), caption, folder / f"curves-{name}.pdf")
    if visits := figures.visits_figure(lines):
        yield _saved(visits, "The visits of the first seed.", folder / f"visits-{name}.pdf")


def _saved(figure: Figure, caption: str, pdf: Path) -> Picture:
    figure.savefig(svg := io.BytesIO(), format="svg")
    figure.set_layout_engine("none")  # laying it out takes longer than drawing it
    figure.savefig(pdf)
    return Picture(caption, base64.b64encode(svg.getvalue()).decode(), pdf.name)


def _machine(series: Series) -> str:
    result = series.runs[0].result
    hardware = [result.get("hardware", {}).get(key) for key in ("machine", "device", "precision")]
    versions = [f"{key} {result.get('versions', {}).get(key)}" for key in ("rwpeer", "torch")]
    return ", ".join(filter(None, [*hardware, *versions]))
