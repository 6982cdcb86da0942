"""An LSTM, on text."""

from torch import Tensor, nn

from benchmarks.tasks import text
from benchmarks.tasks.text import SYMBOLS, WIDTH


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.lstm = nn.LSTM(WIDTH, 2 * WIDTH, batch_first=True)
        self.head = nn.Linear(2 * WIDTH, SYMBOLS)

    def forward(self, symbols: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.symbols(symbols))[0])
        return logits


model, train_data, test_data, loss = Lstm, text.train_data, text.test_data, text.loss
