"""The programs that are measured. Each builder returns a function that runs one step."""

import torch
from torch import nn


def tiny():
    """256 `mm` of 1×1: nothing but the cost of an operator."""
    one = torch.ones(1, 1)

    def step():
        for _ in range(256):
            torch.mm(one, one)

    return step


class Cell(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.from_input = nn.Linear(size, 4 * size)
        self.from_hidden = nn.Linear(size, 4 * size)

    def forward(self, x, hidden, cell):
        gates = self.from_input(x) + self.from_hidden(hidden)
        enter, forget, update, leave = gates.chunk(4, 1)
        cell = torch.sigmoid(forget) * cell + torch.sigmoid(enter) * torch.tanh(update)
        return torch.sigmoid(leave) * torch.tanh(cell), cell


class Recurrent(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.cell = Cell(size)

    def forward(self, inputs):
        hidden = cell = torch.zeros_like(inputs[0])
        for x in inputs.unbind(0):
            hidden, cell = self.cell(x, hidden, cell)
        return hidden


def _training(model, optimizer, loss):
    def step():
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step


def linear():
    """The shortest of training steps, for runs of very many."""
    model, inputs = nn.Linear(8, 8), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return _training(model, optimizer, lambda model: model(inputs).sum())


def lstm(transform=lambda model: model):
    """A hand-written LSTM cell: 50 timesteps, batch 16, hidden 32, Adam."""
    model, inputs = transform(Recurrent(32)), torch.randn(50, 16, 32)
    # The loss must stay away from 0, where denormal numbers would slow the arithmetic.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    return _training(model, optimizer, lambda model: model(inputs).square().mean())


def scripted():
    """The LSTM, through `torch.jit.script`."""
    return lstm(torch.jit.script)


def transformer():
    """A 4-layer TransformerEncoder: d 128, batch 4×64, AdamW."""
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model, inputs = nn.TransformerEncoder(layer, 4), torch.randn(4, 64, 128)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    return _training(model, optimizer, lambda model: (model(inputs) - inputs).square().mean())


def distilgpt2():
    """distilbert/distilgpt2: batch 2×64, AdamW."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (2, 64))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    return _training(model, optimizer, lambda model: model(tokens, labels=tokens).loss)


def build(name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return globals()[name]()
