import io
import itertools

import pytest
from rich.cells import cell_len
from scenes import Scene, training
from screen_text import as_text

from torchblame.report.terminal import console, screen
from torchblame.store.schema import SpanKind

KEYS = ["line", "module", "op", "phase", "region", "stack"]
HOSTILE = "[bold]\x1b[2J:smile:漢字" + "x" * 200


@pytest.fixture(scope="module")
def run():
    return training().run()


@pytest.fixture(scope="module")
def hostile():
    scene = Scene(argv=[HOSTILE], error=HOSTILE)
    word = HOSTILE.replace(":", "")
    scene.texts[f"{word}.py"] = HOSTILE
    scene.classes[word] = HOSTILE
    scene.op(HOSTILE, 0, 2e9, f"@{word} {word}.py:1:{word}", shapes=HOSTILE)
    scene.span(HOSTILE, 0, 2e9, SpanKind.REGION)
    scene.step(0, 2e9)
    return scene.run()


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_first_screen(run):
    screen = rows(as_text(run))
    assert "Step 20.0 ms median" in screen
    assert any(row.startswith("backward 10.0 ms 50% ▓") for row in screen)
    top = screen.index("80% 16.0 6.00 10.0 0 train.py:4 main")
    assert screen[top + 1] == f"{'█' * 10}{'▓' * 17} line_4()"
    assert "16.0 6.00 10.0 2 layers.* ×2 Layer" in screen
    assert "Shortened" not in screen[-1]


@pytest.fixture(scope="module")
def crowded():
    """Twelve lines, each in a module of its own and slow enough for a finding."""
    scene = Scene()
    for start in range(0, 600, 120):
        for index in range(12):
            stack, now = f"1 @ {index + 2} @layer{index}", start + 10 * index
            scene.call(now, stack)
            scene.op("aten::mm", now, now + 1, stack)
            scene.python(now + 1, now + 10, stack if index > 7 else "20")
        scene.step(start, start + 120)
    return scene.run()


@pytest.mark.parametrize("height", [30, 36])
def test_a_crowded_screen_is_shortened_and_says_where_the_rest_is(crowded, monkeypatch, height):
    whole = rows(as_text(crowded, limit=10))
    monkeypatch.setattr(screen, "_HEIGHT", height)
    shown = rows(as_text(crowded))
    assert len(shown) <= height < len(whole)
    assert "--top 10" in shown[-1]
    assert not any("Shortened" in row for row in whole)
    assert shown[:8] == whole[:8]
    assert any("train.py:20" in row for row in shown[8:])


def test_by_module_lists_each_layer(run):
    listed = [row for row in rows(as_text(run, ["module"])) if "layers." in row]
    assert listed == [f"8.00 3.00 5.00 1 layers.{index} Layer" for index in (0, 1)]


@pytest.mark.parametrize(("last_ms", "last_class"), [(50, "Layer"), (1, "ReLU")])
def test_layers_that_differ_are_not_folded(last_ms, last_class):
    scene = Scene()
    scene.classes["h.2"] = last_class
    for index, end in enumerate((1, 2, 2 + last_ms)):
        scene.op("aten::mm", index, end, f"1 @h.{index}")
    scene.step(0, 2 + last_ms)
    text = as_text(scene.run())
    assert "h.2" in text
    assert "h.*" not in text


def test_by_op_and_line_says_where_an_operator_is_called(run):
    table = rows(as_text(run, ["op", "line"]))
    assert table[table.index("2 6.00 6.00 aten::mm") + 1] == "2 6.00 6.00 train.py:4 line_4()"


def test_a_group_of_nested_operators_counts_their_time_once():
    scene = Scene()
    scene.op("aten::linear", 0, 5, "1")
    scene.op("aten::addmm", 1, 5, "1")
    scene.step(0, 5)
    assert rows(as_text(scene.run(), ["line", "op"]))[-3:] == [
        "2 5.00 5.00 train.py:1 line_1()",
        "1 4.00 4.00 aten::addmm",
        "1 1.00 5.00 aten::linear",
    ]


def test_operators_split_by_their_shapes():
    scene = Scene(shapes=True)
    scene.op("aten::mm", 0, 1, "1", shapes="[[100,100],[100,100]]")
    scene.op("aten::mm", 1, 5, "1", shapes="[[200,100],[100,100]]")
    scene.step(0, 5)
    assert rows(as_text(scene.run(), ["op"]))[-3:] == [
        "2 5.00 5.00 1.20 aten::mm",
        "1 4.00 4.00 1.00 [[200,100],[100,100]]",
        "1 1.00 1.00 2.00 [[100,100],[100,100]]",
    ]


@pytest.mark.parametrize("width", [40, 80])
def test_users_text_fits_and_stays_text(hostile, width):
    pairs = itertools.pairwise([*KEYS, KEYS[0]])
    for by in [(), *zip(KEYS), *pairs, ("kernel",)]:
        text = as_text(hostile, by, width)
        assert max(map(cell_len, text.splitlines())) <= width, by
        assert "\x1b" not in text
    assert "[bold]\\x1b[2J:smile:" in as_text(hostile, ["op"])


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def shown(run, stream=io.TextIOWrapper, encoding="utf-8"):
    output = stream(io.BytesIO(), encoding)
    console.show(screen.sections(run), output)
    return output.buffer.getvalue()


def test_colour_only_on_a_terminal_that_wants_it(run, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TERM"):
        monkeypatch.delenv(name, raising=False)
    assert b"\x1b[" in shown(run, Terminal)
    assert b"\x1b" not in shown(run)
    monkeypatch.setenv("NO_COLOR", "1")
    assert b"\x1b" not in shown(run, Terminal)


def test_a_stream_that_is_not_utf_8_gets_plain_bars(run, hostile):
    assert b"##########=====" in shown(run, encoding="ascii")
    assert b"smile" in shown(hostile, encoding="cp1252")
