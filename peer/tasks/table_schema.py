"""What hosts tell each other of their tables, and the meaning of columns that follows from it."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from peer.errors import UserError
from peer.tasks.cells import Column
from peer.tasks.csv_file import MAX_COLUMNS
from peer.tasks.names import Classes, Message, Name, key_of, merged_classes

Count = Annotated[int, Field(ge=0, lt=2**62)]
_LEAST_VALUES_FOR_STATISTICS, _LEAST_VALUES_FOR_UNIQUENESS = 10, 50
_LEAST_BITS, MAX_BITS = 16, 64
_MAX_NUMBER = 1e100  # so that no square overflows


class Moments(Message):
    count: Count = 0
    mean: float = 0
    variance: float = Field(0, ge=0)

    def __add__(self, other: Self) -> Moments:
        if not (count := self.count + other.count):
            return self
        share, gap = other.count / count, other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return Moments(count=count, mean=self.mean + share * gap, variance=variance)


class Summary(Message):
    """Of one column, on one host or on several."""

    name: Name
    hosts: Count = 1
    numbers: Count = 0
    texts: Count = 0
    dates: Count = 0
    distinct: Count = 0  # summed over the hosts
    moments: Moments = Moments()
    magnitude: float = Field(0, ge=0)

    @classmethod
    def of(cls, column: Column) -> Summary:
        given = column.cells[column.given]
        summary = cls(name=column.name, distinct=len(np.unique(given)))
        summary.texts = len(given) * (column.kind == "text")
        summary.dates = len(column.cells) * (column.kind == "dates")
        if column.kind == "numbers":
            numbers = given.view(np.float64).clip(-_MAX_NUMBER, _MAX_NUMBER)
            summary.numbers = len(numbers)
            summary.magnitude = _power_of_two(math.sqrt(np.square(numbers).mean()))
            # The mean of a few values, or of equal ones, would give a cell away.
            if len(numbers) >= _LEAST_VALUES_FOR_STATISTICS and summary.distinct > 1:
                unit = _power_of_two(numbers.std()) / 16 or 1
                mean, deviation = (unit * round(x / unit) for x in (numbers.mean(), numbers.std()))
                summary.moments = Moments(count=len(numbers), mean=mean, variance=deviation**2)
        return summary

    def __add__(self, other: Self) -> Summary:
        added = ("hosts", "numbers", "texts", "dates", "distinct", "moments")
        sums = {field: getattr(self, field) + getattr(other, field) for field in added}
        magnitude = max(self.magnitude, other.magnitude)
        return Summary(name=max(self.name, other.name), magnitude=magnitude, **sums)

    def as_numbers(self) -> Numeric:
        scale = math.sqrt(self.moments.variance) or self.magnitude or 1
        return Numeric(name=self.name, mean=self.moments.mean, scale=scale)


class Description(Message):
    """Of one host's table, or of several. A host without rows has no columns."""

    columns: list[Summary] = Field(max_length=4 * MAX_COLUMNS)
    label: Summary
    ignored: list[Name] = Field(max_length=MAX_COLUMNS)  # those of the listed columns that exist
    classes: Classes
    is_quantity: bool = False  # the label has numbers that are no classes

    @classmethod
    def pooled(cls, descriptions: Iterable[Description]) -> Description:
        first, *others = descriptions
        columns = {key_of(column.name): column for column in first.columns}
        for column in (column for other in others for column in other.columns):
            key = key_of(column.name)
            columns[key] = columns[key] + column if key in columns else column
        return cls(
            columns=[columns[key] for key in sorted(columns)],
            label=sum((other.label for other in others), first.label),
            ignored=sorted({name for each in (first, *others) for name in each.ignored}),
            classes=merged_classes(name for each in (first, *others) for name in each.classes),
            is_quantity=any(each.is_quantity for each in (first, *others)),
        )


class Numeric(Message):
    name: Name
    mean: float
    scale: float = Field(gt=0)


class Categorical(Message):
    name: Name
    bits: int = Field(ge=1, le=MAX_BITS)


class TableSchema(Message):
    task: Literal["table"] = "table"
    label: Numeric  # its scaling counts only where there are no classes
    classes: Classes
    numeric: list[Numeric] = Field(max_length=2 * MAX_COLUMNS)
    categorical: list[Categorical] = Field(max_length=2 * MAX_COLUMNS)
    left_out: dict[Name, str]  # with the reason

    @property
    def columns(self) -> list[str]:
        return [c.name for c in self.numeric] + [c.name for c in self.categorical]

    @classmethod
    def following(cls, pooled: Description, categorical: set[str]) -> TableSchema:
        """Where hosts disagree the majority decides, and the others learn of it at their visits."""
        label = pooled.label
        if not label.hosts:
            raise UserError(f"No row has a value for '{label.name}'.")
        is_regression = (pooled.is_quantity and label.numbers > label.texts) or not pooled.classes
        classes = [] if is_regression else pooled.classes
        if len(classes) == 1:
            raise UserError(f"All rows have the same '{label.name}', so there is nothing to learn.")
        schema = cls(
            label=label.as_numbers(), classes=classes, numeric=[], categorical=[], left_out={}
        )
        for column in pooled.columns:
            is_listed = key_of(column.name) in categorical
            if reason := _reason_to_leave_out(column, label.hosts, is_listed):
                schema.left_out[column.name] = reason
            elif column.numbers > column.texts and not is_listed:
                schema.numeric.append(column.as_numbers())
            else:
                bits = min(max(_LEAST_BITS, 2 * column.distinct), MAX_BITS)
                schema.categorical.append(Categorical(name=column.name, bits=bits))
        if not schema.numeric and not schema.categorical:
            raise UserError(f"No column is left to predict '{label.name}' from: {schema.left_out}.")
        return schema


def _reason_to_leave_out(column: Summary, hosts: int, is_listed: bool) -> str | None:
    values = column.numbers + column.texts
    if 2 * column.hosts <= hosts:
        return f"only {column.hosts} of {hosts} hosts have it"
    if column.dates > values:
        return "it holds dates or times"
    if not values:
        return "it is empty"
    is_text = column.texts >= max(column.numbers, _LEAST_VALUES_FOR_UNIQUENESS)
    if is_text and 2 * column.distinct > values and not is_listed:
        return "nearly every row has a text of its own"
    return None


def _power_of_two(size: float) -> float:
    return 2.0 ** math.frexp(size)[1] if size else 0
