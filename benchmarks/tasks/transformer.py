"""A transformer of two layers, on text."""

import torch
from torch import Tensor, nn

from benchmarks.tasks import text
from benchmarks.tasks.text import CONTEXT, SYMBOLS, WIDTH


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, symbols: Tensor) -> Tensor:
        x = self.symbols(symbols) + self.places.weight
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        logits: Tensor = self.head(x)
        return logits


model, train_data, test_data, loss = Transformer, text.train_data, text.test_data, text.loss
