"""With Transformers' `generate`, a step is a token, whatever the loop around it."""

import pytest

PROGRAM = """
import time, torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1)).eval()

def slow(module, args):
    time.sleep(0.1 if args[0].shape[1] > 1 else 0.02)  # planted

model.transformer.wte.register_forward_pre_hook(slow)
requests_ms = []
for prompts in DataLoader(torch.ones(8, 6, dtype=torch.long), batch_size=2):
    began = time.perf_counter()
    model.generate(prompts, max_new_tokens=5, do_sample=False, pad_token_id=0)
    requests_ms.append(1000 * (time.perf_counter() - began))
print(max(requests_ms))
"""


@pytest.mark.preloaded
def test_prefill_decode_and_tokens_a_second(project):
    pytest.importorskip("transformers")
    report = project.record(PROGRAM)
    steps, found = report["steps"], report["generation"]
    assert (report["stage"], steps["found_by"]) == ("decode", "generate")
    assert (steps["seen"], steps["recorded"]) == (16, 5)
    assert 19 < report.per_step("planted", "python_ms") < 50
    assert (found["requests"], found["prompt_tokens"], found["new_tokens"]) == (4, 48, 40)
    longest_ms = float(report.process.stdout)
    assert 100 < found["prefill_ms"] < longest_ms - 4 * 20
    assert 20 < found["decode_ms"] < 60
    assert 0.95 * 10_000 / longest_ms < found["tokens_per_s"] < 10 / 0.18
    assert "tokens/s" in project.screen()
    assert project.report("--stage", "prefill")["steps"]["seen"] == 4
