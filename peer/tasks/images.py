"""`images`: a folder of class folders, and a torchvision model by name."""

import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

from peer.errors import UserError
from peer.settings import NAMED_WEIGHTS, Settings
from peer.tasks import image_model
from peer.tasks.image_files import UNREADABLE, image_files, opens, square_of, subfolders
from peer.tasks.image_model import ImagesSchema
from peer.tasks.names import Classes, Message, key_of, listed, merged_classes, numbers_among
from peer.tasks.surveyed import renumbering

_TEST_FOLDERS = ("test", "val", "valid", "validation")
_MAX_STAND_INS = 20
_log = logging.getLogger(__name__)


class _Description(Message):
    classes: Classes


class _Photos(Dataset[tuple[Tensor, np.int64]]):
    def __init__(self, root: Path, files: dict[str, int], side: int) -> None:
        self._files, self.targets, self._side = list(files), np.array([*files.values()]), side
        # A photo stays on its side of the hold-out when others are added.
        names = (os.fsencode(file.removeprefix(str(root))) for file in files)
        self.lots = np.array([xxhash.xxh3_64_intdigest(name) / 2**64 for name in names])

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, np.int64]:
        try:
            return square_of(self._files[index], self._side), self.targets[index]
        except UNREADABLE as error:
            _log.warning("%s is damaged, and is left out: %s", self._files[index], error)
            return self._stand_in(index)

    def _stand_in(self, damaged: int) -> tuple[Tensor, np.int64]:
        """The one with the nearest lot, which is nearly always on the same side of the hold-out."""
        for index in np.argsort(abs(self.lots - self.lots[damaged]))[1:_MAX_STAND_INS]:
            with suppress(*UNREADABLE):
                return square_of(self._files[index], self._side), self.targets[index]
        raise UserError(f"{self._files[damaged]} and many other images are damaged.")


class Images:
    def __init__(self, data: Path, settings: Settings, base: Path) -> None:
        self._settings = settings
        self._weights: Path | str = settings.weights
        if settings.weights not in NAMED_WEIGHTS:
            self._weights = base / Path(settings.weights).expanduser()
            if not self._weights.is_file():
                raise UserError(f"The weights are missing: {self._weights} is no file.")
        # A wrong name or a failing download should show now, not when the model arrives.
        image_model.network(self._schema(["a", "b"]), self._weights)
        if not data.is_dir():
            raise UserError(f"`data` has to be a folder of class folders, and {data} is a file.")
        self._classes: list[str] = []
        self._unreadable: list[str] = []
        parts = {key_of(f.name): f for f in subfolders(data) if any(image_files(f))}
        # A class may be called train, but hardly beside one called test.
        has_classes = "train" in parts and bool(subfolders(parts["train"]))
        is_split = has_classes and (len(parts) == 1 or not parts.keys().isdisjoint(_TEST_FOLDERS))
        self.train = self._photos(parts["train"] if is_split else data)
        test = next((parts[name] for name in _TEST_FOLDERS if is_split and name in parts), None)
        self.test = self._photos(test) if test else None
        if not len(self.train) and (loose := next(image_files(data), None)):
            raise UserError(
                f"{data} has no readable image in a class folder, such as {data / 'cats/1.jpg'}. "
                f"It has {loose}."
            )
        for file in self._unreadable:
            _log.warning("%s cannot be read as an image, and is left out", file)
        count = len(self._unreadable)
        self.remark = f"{count} image files cannot be read; its log names them" if count else ""

    def _photos(self, root: Path) -> _Photos:
        files: dict[str, int] = {}
        for folder in subfolders(root):
            readable = {file: opens(file) for file in image_files(folder)}
            self._unreadable += [file for file in readable if not readable[file]]
            if any(readable.values()):
                files |= {file: len(self._classes) for file in readable if readable[file]}
                self._classes.append(os.fsencode(folder.name).decode(errors="replace"))
        return _Photos(root, files, image_model.loaded_side(self._settings.image_size))

    def describe(self) -> bytes:
        return _Description(classes=merged_classes(self._classes)).model_dump_json().encode()

    def pool(self, descriptions: list[bytes]) -> bytes:
        names = (n for text in descriptions for n in _Description.model_validate_json(text).classes)
        return _Description(classes=merged_classes(names)).model_dump_json().encode()

    def schema(self, pooled: bytes) -> bytes:
        if len(classes := _Description.model_validate_json(pooled).classes) < 2:
            raise UserError(f"There are images of {len(classes)} classes, and training needs two.")
        return self._schema(classes).model_dump_json().encode()

    def _schema(self, classes: list[str]) -> ImagesSchema:
        settings = self._settings
        return ImagesSchema(classes=classes, model=settings.model, image_size=settings.image_size)

    def mismatch(self, schema: bytes) -> str:
        numbers = numbers_among(ImagesSchema.model_validate_json(schema).classes, self._classes)
        new = sorted({name for name, n in zip(self._classes, numbers, strict=True) if n < 0})
        return f"it has the class {listed(new)}, which no host had at the start" if new else ""

    def functions(self, schema: bytes) -> SimpleNamespace:
        agreed = ImagesSchema.model_validate_json(schema)
        renumbered = renumbering(numbers_among(agreed.classes, self._classes))

        def prepare(batch: list[Tensor], training: bool) -> list[Tensor]:
            return [image_model.inputs_of(batch[0], agreed, training), renumbered(batch[1])]

        model = partial(image_model.network, agreed, self._weights, self._settings.freeze)
        return SimpleNamespace(model=model, prepare=prepare)
