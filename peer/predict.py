"""`rwpeer predict`: labels rows or images with an exported model, which carries all it needs."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from peer.errors import UserError
from peer.export import load_state, read_about
from peer.settings import DECIMAL_MARKS
from peer.tasks.names import key_of

if TYPE_CHECKING:
    from peer.tasks.image_model import ImagesSchema
    from peer.tasks.table_schema import TableSchema

Row = list[str | int | float]
_ROWS_AT_ONCE, _IMAGES_AT_ONCE = 4096, 32


def predict(
    model_file: Path, inputs: list[Path], decimal_mark: str, skipped: Callable[[str], None]
) -> Iterator[Row]:
    """A header, then a row for each input row or image. Mistakes are raised before the header."""
    schema = read_about(model_file).get("schema")
    task = schema.get("task") if isinstance(schema, dict) else None
    if missing := next((path for path in inputs if not path.exists()), None):
        raise UserError(f"{missing} does not exist.")
    try:
        if task == "table":
            from peer.tasks.table_schema import TableSchema

            agreed = TableSchema.model_validate_json(json.dumps(schema))
            return _label_rows(agreed, model_file, inputs, DECIMAL_MARKS[decimal_mark])
        if task == "images":
            from peer.tasks.image_model import ImagesSchema

            return _label_images(ImagesSchema.model_validate(schema), model_file, inputs, skipped)
    except ValidationError:
        raise UserError(f"{model_file} is damaged: its schema is not valid.") from None
    raise UserError(
        f"{model_file} is not from the task table or images. Load it into the task's model() with "
        "load_state_dict."
    )


def _label_rows(
    schema: TableSchema, model_file: Path, files: list[Path], decimal_mark: str | None
) -> Iterator[Row]:
    from peer.tasks import table_model
    from peer.tasks.cells import parse_columns
    from peer.tasks.csv_file import read_sheet

    if len(files) > 1 or files[0].is_dir():
        raise UserError(f"{model_file} labels the rows of one CSV file.")
    sheet = read_sheet(files[0], schema.columns).only(set(map(key_of, schema.columns)))
    columns = parse_columns(sheet, {key_of(c.name) for c in schema.categorical}, decimal_mark)
    if mismatch := table_model.mismatch(schema, columns):
        raise UserError(f"{files[0]} does not fit the model: {mismatch}.")
    net = _loaded(table_model.network(schema), model_file)
    features, cells = table_model.Features(schema, columns), table_model.cells_of(columns)
    yield ["row", schema.label.name, *["probability"] * bool(schema.classes)]
    for start in range(0, len(cells), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        outputs, numbers = net(features(cells[part])), sheet.row_numbers[part].tolist()
        if schema.classes:
            yield from _classified(numbers, outputs, schema.classes)
        else:
            values = (outputs.double().squeeze(1) * schema.label.scale + schema.label.mean).tolist()
            yield from ([n, float(f"{x:.10g}")] for n, x in zip(numbers, values, strict=True))


def _label_images(
    schema: ImagesSchema, model_file: Path, inputs: list[Path], skipped: Callable[[str], None]
) -> Iterator[Row]:
    from peer.tasks import image_model
    from peer.tasks.image_files import UNREADABLE, image_files, square_of

    files = [f for path in inputs for f in (image_files(path) if path.is_dir() else [str(path)])]
    if not files:
        raise UserError(f"{inputs[0]} holds no images.")
    net = _loaded(image_model.network(schema), model_file).to(memory_format=torch.channels_last)
    read = partial(square_of, side=image_model.loaded_side(schema.image_size))
    yield ["file", "class", "probability"]
    with ThreadPoolExecutor(torch.get_num_threads()) as readers:
        for start in range(0, len(files), _IMAGES_AT_ONCE):
            squares = {}
            reads = {
                file: readers.submit(read, file) for file in files[start : start + _IMAGES_AT_ONCE]
            }
            for file, square in reads.items():
                try:
                    squares[file] = square.result()
                except UNREADABLE as error:
                    skipped(f"{file} cannot be read as an image: {error}")
            if squares:
                images = image_model.inputs_of(torch.stack([*squares.values()]), schema, False)
                yield from _classified([*squares], net(images), schema.classes)


def _loaded(net: nn.Module, model_file: Path) -> nn.Module:
    try:
        net.load_state_dict(load_state(model_file))
    except RuntimeError as error:
        raise UserError(f"{model_file} does not fit its own schema: {error!s:.300}") from None
    return net.eval().requires_grad_(False)


def _classified(
    sources: list[str] | list[int], logits: Tensor, classes: list[str]
) -> Iterator[Row]:
    probabilities, numbers = (each.tolist() for each in logits.softmax(1).max(1))
    for place, (number, probability) in enumerate(zip(numbers, probabilities, strict=True)):
        yield [sources[place], classes[number], round(probability, 4)]
