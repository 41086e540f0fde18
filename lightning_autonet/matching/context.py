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

    nn.LSTMCell would multiply the query and the read by their weights again at every step, which triples the work.
    """

    doubling: Tensor

    def __init__(self, size: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        # The four gates' weights, split by what they multiply, so that only the state's product is in the loop.
        self.from_query = nn.Linear(size, 4 * size)
        self.from_read = nn.Linear(size, 4 * size, bias=False)
        self.from_state = nn.Linear(size, 4 * size, bias=False)
        self.register_buffer("doubling", torch.tensor([1.0, 1, 1, 2]).repeat_interleave(size), persistent=False)

    def forward(self, queries: Tensor, support: Tensor) -> Tensor:
        """[E, Q, d] and [E, S, d] to [E, Q, d]."""
        # tanh(x) is computed as 2σ(2x) − 1, which is three times as fast on a CPU. Hence the doubled gate and cell.
        query_gates = self.from_query(queries) * self.doubling
        read_gates = self.from_read(support) * self.doubling  # attending over these equals projecting what was read
        from_state = self.from_state.weight.T * self.doubling
        hidden, doubled_cell = queries, torch.zeros_like(queries)
        for _ in range(self.steps):
            attention = (hidden @ support.mT).softmax(2)  # [E, Q, S]
            gates = torch.baddbmm(query_gates, attention, read_gates).flatten(0, 1)
            gates = gates.addmm_(hidden.flatten(0, 1), from_state).sigmoid_()
            keep, write, show, candidate = gates.unflatten(0, queries.shape[:2]).chunk(4, dim=2)
            doubled_cell = (keep * doubled_cell).addcmul_(write, candidate - 0.5, value=4)
            hidden = torch.addcmul(queries, show, doubled_cell.sigmoid() - 0.5, value=2)
        return hidden
