"""All of DistilGPT2 (Sanh et al., 2019), fine-tuned on Python's documentation."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.tasks.text import CONTEXT, documentation

_NAME = "distilbert/distilgpt2"
_HELD_OUT = 100


def model() -> nn.Module:
    net: nn.Module = AutoModelForCausalLM.from_pretrained(_NAME)
    return net


def _windows() -> Tensor:
    tokens = AutoTokenizer.from_pretrained(_NAME)(documentation(), verbose=False).input_ids
    return torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)


def train_data(data: Path) -> TensorDataset:
    return TensorDataset(_windows()[_HELD_OUT:])


def test_data(data: Path) -> TensorDataset:
    return TensorDataset(_windows()[:_HELD_OUT])


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    value: Tensor = model(batch[0], labels=batch[0]).loss
    return value
