"""`table`: a CSV file and a label column, for classification or regression."""

from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from peer.errors import UserError
from peer.settings import DECIMAL_MARKS, Settings
from peer.tasks import table_model
from peer.tasks.cells import Column, hash_of, parse_columns
from peer.tasks.csv_file import Sheet, read_sheet
from peer.tasks.names import MAX_CLASSES, key_of, listed, merged_classes, numbers_among
from peer.tasks.surveyed import renumbering
from peer.tasks.table_schema import Description, Summary, TableSchema

# Numbers are taken for classes if they are this few, this small and whole.
_MAX_NUMBERED_CLASSES, _MAX_CLASS_NUMBER = 20, 99
_LEAST_ROWS_PER_CLASS, _LEAST_ROWS_TO_JUDGE = 3, 50


class Table:
    test = None

    def __init__(self, data: Path, settings: Settings) -> None:
        assert settings.label is not None
        self._categorical = set(map(key_of, settings.categorical))
        label_key, self._objective = key_of(settings.label), settings.objective
        if data.is_dir():
            raise UserError(f"The task table needs a CSV file as `data`, and {data} is a folder.")
        sheet, self._ignore = read_sheet(data, [settings.label]), set(map(key_of, settings.ignore))
        self._ignored = sorted(self._ignore.intersection(map(key_of, sheet.columns)))
        sheet = sheet.only({*map(key_of, sheet.columns)} - self._ignore | {label_key}).labelled(
            label_key
        )
        as_text = self._categorical | (
            {label_key} if self._objective == "classification" else set()
        )
        columns = parse_columns(sheet, as_text, DECIMAL_MARKS[settings.decimal_mark], label_key)
        label = next(column for column in columns if key_of(column.name) == label_key)
        if label.kind == "dates" or (label.kind == "text" and self._objective == "regression"):
            raise UserError(
                f"{sheet.path}: the label '{label.name}' holds {label.kind}, not numbers."
            )
        rows = np.flatnonzero(label.given)
        labelled = [column._replace(cells=column.cells[rows]) for column in columns]
        cells = table_model.cells_of(labelled)
        self._columns = [
            column._replace(cells=cells[:, place].numpy()) for place, column in enumerate(labelled)
        ]
        self._label = self._columns[[c.name for c in columns].index(label.name)]
        _, firsts, own_numbers = np.unique(self._label.cells, True, True)
        self._is_quantity = self._holds_quantities(len(firsts))
        self._classes = (
            [] if self._is_quantity else _class_names(sheet, label, rows[firsts], len(rows))
        )
        self.remark = _remark(sheet, label, len(self._classes))
        values = torch.tensor(self._label.numbers)
        self.train = TensorDataset(cells, torch.from_numpy(own_numbers), values)

    def _holds_quantities(self, distinct: int) -> bool:
        if self._objective != "auto" or self._label.kind != "numbers":
            return self._objective == "regression"
        numbers = self._label.numbers
        are_codes = (numbers == numbers.round()) & (abs(numbers) <= _MAX_CLASS_NUMBER)
        return distinct > _MAX_NUMBERED_CLASSES or not are_codes.all()

    def describe(self) -> bytes:
        rows, label = len(self.train), Summary.of(self._label)
        label.hosts = int(rows > 0)
        # A few numbers might be measurements after all, and those stay on their host.
        in_doubt = self._objective == "auto" and self._label.kind == "numbers"
        in_doubt &= rows < _LEAST_ROWS_PER_CLASS * len(self._classes)
        description = Description(
            columns=[Summary.of(c) for c in self._columns if rows and c is not self._label],
            label=label,
            ignored=self._ignored,
            classes=[] if in_doubt else merged_classes(self._classes),
            is_quantity=self._is_quantity,
        )
        return description.model_dump_json().encode()

    def pool(self, descriptions: list[bytes]) -> bytes:
        pooled = Description.pooled(map(Description.model_validate_json, descriptions))
        return pooled.model_dump_json().encode()

    def schema(self, pooled: bytes) -> bytes:
        description = Description.model_validate_json(pooled)
        known = {key_of(column.name) for column in (*description.columns, description.label)}
        for setting, names in (("categorical", self._categorical), ("ignore", self._ignore)):
            if description.columns and (unknown := sorted(names - known - {*description.ignored})):
                raise UserError(f"`{setting}` lists {listed(unknown)}, which no table has.")
        return TableSchema.following(description, self._categorical).model_dump_json().encode()

    def mismatch(self, schema: bytes) -> str:
        agreed = TableSchema.model_validate_json(schema)
        if not agreed.classes and self._label.kind == "text":
            return f"its label '{self._label.name}' holds text, and the other hosts' holds numbers"
        if agreed.classes and self._is_quantity:
            return f"its label '{self._label.name}' holds numbers that are not the agreed classes"
        numbers = numbers_among(agreed.classes, self._classes) if agreed.classes else []
        if new := [
            name for name, number in zip(self._classes, numbers, strict=False) if number < 0
        ]:
            which = listed(new) if self._label.kind == "text" else "numbers"
            return f"its label has {which}, which the hosts did not agree on at the start"
        return table_model.mismatch(agreed, self._columns)

    def functions(self, schema: bytes) -> SimpleNamespace:
        agreed = TableSchema.model_validate_json(schema)
        features = cache(lambda: table_model.Features(agreed, self._columns))
        renumbered, label = renumbering(numbers_among(agreed.classes, self._classes)), agreed.label

        def prepare(batch: list[Tensor], training: bool) -> list[Tensor]:
            cells, own_classes, values = batch
            if agreed.classes:
                return [features()(cells), renumbered(own_classes)]
            return [features()(cells), ((values - label.mean) / label.scale).float()]

        def metrics(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
            errors = label.scale * (model(batch[0]).double().squeeze(1) - batch[1])
            return {"mae": errors.abs().mean(), "mse": errors.square().mean()}

        regression = (
            {} if agreed.classes else {"loss": table_model.squared_error, "metrics": metrics}
        )
        return SimpleNamespace(
            model=partial(table_model.network, agreed), prepare=prepare, **regression
        )


def _remark(sheet: Sheet, label: Column, classes: int) -> str:
    remarks = []
    if dropped := np.count_nonzero(~label.given):
        remarks.append(f"{dropped:,} rows are left out, since their label says that it is missing")
    spellings = sheet.columns[label.name].filter(label.given).unique() if classes else ()
    if (merged := len({key_of(text.as_py()) for text in spellings}) - classes) > 0:
        remarks.append(
            f"{merged} labels are another's number, as 1.10 is 1.1, and count as that class"
        )
    return "; ".join(remarks)


def _class_names(sheet: Sheet, label: Column, examples: np.ndarray, rows: int) -> list[str]:
    """From one example of each class. A number is spelt in one way, as 1.0 and 1 are one class."""
    if len(examples) > MAX_CLASSES or _LEAST_ROWS_TO_JUDGE <= rows < 2 * len(examples):
        raise UserError(
            f"{sheet.path}: '{label.name}' has {len(examples):,} values in {rows:,} rows, "
            f"too many for classes (the limit is {MAX_CLASSES:,}, and half the rows)."
        )
    texts = sheet.columns[label.name].take(examples).to_pylist()
    return [
        text if cell == hash_of(text) else f"{number:.15g}"
        for text, cell, number in zip(
            texts, label.cells[examples], label.numbers[examples], strict=True
        )
    ]
