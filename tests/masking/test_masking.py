"""In each case, what is between « and » is hidden, and all else stays."""

import ast
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchblame.masking import mask_arguments, mask_source, mask_text

RANDOM = "9f8e7d6c5b4a39281706f5e4d3c2b1a098765432"
MIXED = "Zq3xV9mK2pLw7RtB5nYc8HdJ4sFg6AeU1o"


def plain(case):
    return case.replace("«", "").replace("»", "")


def masked(case):
    return re.sub("«(.*?)»", lambda found: re.sub(".", "*", found[1]), case, flags=re.DOTALL)


@pytest.mark.parametrize(
    "case",
    [
        'API_KEY = "«hunter»"',
        "password: str | None = '«p@ss w0rd»'",
        'self.clientSecret = b"«a\\"b»"',
        'HF_TOKEN_PROD = """«two\nlines»"""',
        'TOKEN = (\n    "«first-half»"  # why\n    "«second-half»"\n)',
        'login(token="«correcthorse»", user="ann")',
        f'wandb.login(key="«{RANDOM}»")',
        'os.environ["MY_KEY"] = "«plain»"',
        'os.environ.setdefault("WANDB_API_KEY", "«plain»")',
        'value = os.getenv("DB_PASS", "«plain»")',
        'token = os.environ.get("T", "«fallback»") or "«another»"',
        f'api_key = SecretStr("«{MIXED}»")',
        'config = {"api-key":\n    "«plain»", "lr": "0.1"}',
        'if password == "«plain»": print("welcome")',
        'parser.add_argument("--hf-token", type=str, help="yours (a)", default="«plain»")',
        'run(["upload", "--token", "«plain»", "--to", "hub"])',
        "os.system(\"API_KEY=«plain» upload --password '«two words»' --lr 3\")",
        "# old: aws_secret_access_key = «plain»",
        "# api_key = '«plain»'",
        """body = '{"password": "«plain»", "user": "ann"}'""",
        'url = "postgres://«ann:p@ss»@db.example/runs"',
        'url = "https://ann:«a/b+c»@example.org/x?access_token=«plain»&page=2"',
        f'login("hf_«{MIXED}»")',
        f'OpenAI("sk-«proj-{MIXED}»")',
        f'headers = dict(a="Bearer «{MIXED}»")',
        'x = "AKIA«ABCDEFGHIJKLMNOP»"',
        f'pem = """-----BEGIN PRIVATE KEY-----«\n{MIXED}\n»-----END PRIVATE KEY-----"""',
        'İé = 1; SECRET = "«plaín»"',
        'API_KEY = "«continued»\\\n«here»"',
    ],
)
def test_credentials_in_source_are_hidden(case):
    assert mask_source(plain(case)) == masked(case)
    ast.parse(masked(case))


def test_a_number_stays_a_number():
    assert (
        mask_source("password = 73914\nmax_tokens = 4096") == "password = 00000\nmax_tokens = 4096"
    )


@pytest.mark.parametrize(
    "code",
    [
        'best = max(rows, key="loss")',
        'LABEL_KEY = "labels"; monitor_key = "val/top5_acc"',
        'key = f"encoder.layer.{index}.attention.self.query.weight"',
        'if key == "model.layer1.0.conv2d.LayerNorm.weight": pass',
        'tokenizer.pad_token = "padding"; token = "<|endoftext|>"',
        'login(token=args.token, api_key=os.environ["OPENAI_API_KEY"])',
        'api_key = config.get("api_key") if mode == "remote" else None',
        'headers = {"Authorization": f"Bearer {token}"}',
        'token_file = "/etc/token"; key_padding_mask = "causal"; tokenizer = "gpt2"',
        'run("generate --max-tokens 512 --token $HF_TOKEN --sort-key loss")',
        'parser.add_argument("--api-key", help="from the settings page", default=None)',
        'forward_pass = "first"; author = "ann"; keys = ["a", "b"]',
        'for name in ("token", "position"): pass',
        'url = "https://example.org:8080/a@b"; remote = "ssh://git@example.org/x"',
        '"""token: the one that pads a batch."""',
        'name = "task-specific-head-for-classification"',
    ],
)
def test_ordinary_code_stays_readable(code):
    assert mask_source(code) == code


@pytest.mark.parametrize(
    "case",
    [
        "train.py --token «plain» --max-tokens 512 --sort-key loss --key «plain»",
        "train.py '--password=«two words»' --api_key '«a b»' --use-auth-token --lr 3",
        "train.py +logger.wandb.api_key=«plain» model.key=loss",
        "train.py --data s3://«id:secret»@bucket/x --set db.password=«plain»",
        f"train.py hf_«{MIXED}»",
    ],
)
def test_a_command_line(case):
    assert mask_arguments(shlex.split(plain(case))) == shlex.split(masked(case))


def test_a_message():
    case = "HTTPError: 401 for https://x.example/?token=«plain»; L['api_key'] == '«plain»'"
    assert mask_text(plain(case)) == masked(case)


PIECES = ["token", "key", "--", "=", ":", ",", '"', "'", '"""', "(", ")", "[", "]", "{", "}", "\n"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "\\", "#", " ", "f", "get", "secret", MIXED])))
def test_lines_and_columns_stay_in_any_text(pieces):
    text = "".join(pieces)
    for mask in (mask_source, mask_text):
        assert list(map(len, mask(text).split("\n"))) == list(map(len, text.split("\n")))


def test_this_projects_own_source_is_unchanged():
    files = [*Path(__file__).parents[2].glob("src/torchblame/analysis/**/*.py")]
    assert len(files) > 30
    assert [f.name for f in files if mask_source(f.read_text()) != f.read_text()] == []
