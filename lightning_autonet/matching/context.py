"""The full-context embeddings. E is episodes, S support examples, Q queries and d features."""

import torch
from torch import Tensor, nn


class SupportContext(nn.Module):
    """g(x, S): each support example's features, plus what LSTMs read before it and after it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(size, size, batch_first=True, bidirectional=True)

    def forward(self, support: Tensor) -> Tensor:
        forwards, backwards = self.lstm(support)[0].chunk(2, dim=2)
        return forwards + backwards + support


class QueryContext(nn.Module):
    """f(x, S): an LSTM whose input is the query and what it last read from the support set by attention.

    nn.LSTMCell would multiply the query and the read by their weights again at every step. With hundreds of features
    or five steps and more, that takes 1.2 to 1.8 times as long.
    """

    def __init__(self, size: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        # The four gates' weights, split by what they multiply, so that only the state's product is in the loop.
        self.from_query = nn.Linear(size, 4 * size)
        self.from_read = nn.Linear(size, 4 * size, bias=False)
        self.from_state = nn.Linear(size, 4 * size, bias=False)

    def forward(self, queries: Tensor, support: Tensor) -> Tensor:
        """[E, Q, d] and [E, S, d] to [E, Q, d]."""
        query_gates = self.from_query(queries)
        read_gates = self.from_read(support)  # attending over these equals projecting what was read
        hidden, cell = queries, torch.zeros_like(queries)
        for _ in range(self.steps):
            attention = (hidden @ support.mT).softmax(2)  # [E, Q, S]
            gates = torch.baddbmm(query_gates, attention, read_gates) + self.from_state(hidden)
            keep, write, show, candidate = gates.chunk(4, dim=2)
            cell = torch.addcmul(keep.sigmoid() * cell, write.sigmoid(), candidate.tanh())
            hidden = torch.addcmul(queries, show.sigmoid(), cell.tanh())
        return hidden
