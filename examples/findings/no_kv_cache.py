"""Generation runs the whole text again for each token. Pass --fixed to apply the fix."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(100, 256), nn.Linear(256, 3 * 256)
        self.mlp = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 100))

    def forward(self, tokens, cache):
        q, k, v = self.project(self.embed(tokens)).chunk(3, -1)
        if cache:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not cache)
        return self.mlp(mixed), (k, v)


model, text, cache = Decoder(), torch.randint(100, (2, 200)), None
with torch.inference_mode():
    for _ in range(30):
        logits, kept = model(text[:, -1:] if cache else text, cache)  # planted
        text = torch.cat([text, logits[:, -1:].argmax(-1)], 1)
        if "--fixed" in sys.argv:
            cache = kept
