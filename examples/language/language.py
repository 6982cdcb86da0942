"""A task file: fine-tune a small language model on each host's own text."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = os.environ.get("LANGUAGE_MODEL", "distilbert/distilgpt2")
CONTEXT_TOKENS = 64


def model() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(NAME)


def train_data(data: Path) -> list[dict[str, Tensor]]:
    text = "\n".join(file.read_text("utf-8") for file in sorted(data.glob("*.txt")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    windows = [part for part in tokens.split(CONTEXT_TOKENS) if len(part) == CONTEXT_TOKENS]
    return [{"input_ids": window, "labels": window} for window in windows]


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss
