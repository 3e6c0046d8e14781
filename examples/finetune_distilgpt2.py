"""Fine-tunes distilgpt2 on Python's own reference topics, which every installation has."""

import argparse
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


class Passages(Dataset):
    def __init__(self, tokenizer, length):
        self.tokenizer = tokenizer
        self.length = length
        self.texts = [text for _, text in sorted(topics.items()) if len(text) > 8 * length]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        tokens = self.tokenizer(self.texts[index], truncation=True, max_length=self.length)
        return torch.tensor(tokens["input_ids"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    loader = DataLoader(Passages(tokenizer, args.length), args.batch_size, shuffle=True)

    for step, batch in enumerate(loader, 1):
        batch = batch.to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
        if step == args.steps:
            break


if __name__ == "__main__":
    main()
