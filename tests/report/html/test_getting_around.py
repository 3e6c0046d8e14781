"""Links, history, the keyboard and searching, in a real browser."""

import re

import pytest
from literal_budget import step, whole_run
from playwright.sync_api import expect
from scenes import Scene, training

import torchblame


@pytest.fixture(scope="module")
def many_operators():
    scene = Scene()
    for index in range(130):
        scene.op(f"op{index:03}", 200 * index, 200 * index + 130 - index, f"1 @ 2 @l{index % 3}.x")
    scene.step(0, 26_000)
    return scene.run()


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return torchblame.load(training().save(tmp_path_factory.mktemp("run")))


def tab(page, title):
    return page.get_by_role("navigation", name="Views").get_by_role("link", name=title)


def test_a_table_keeps_its_order_filter_length_and_scroll(show, many_operators):
    page = show(many_operators, "operators")
    rows = page.locator("tbody tr")
    page.get_by_role("searchbox").fill("op")
    page.get_by_role("button", name="Self").click(click_count=2)
    page.get_by_role("button", name="Show more").click()

    def is_as_left():
        expect(page.get_by_role("searchbox")).to_have_value("op")
        expect(page.locator("output")).to_have_text("130 matches")
        expect(rows).to_have_count(130)
        expect(rows.first).to_contain_text("op129")

    page.reload()
    is_as_left()
    rows.last.get_by_role("link").click()
    expect(page.locator(".selected")).to_contain_text("line_2()")
    page.go_back()
    is_as_left()
    expect(rows.last).to_be_in_viewport()
    expect(rows.last.get_by_role("link")).to_be_focused()
    page.go_forward()
    page.reload()
    tab(page, "Operators").click()
    is_as_left()


def test_the_tree_and_the_zoom_last_through_a_reload(show, steps):
    page = show(steps, "modules")
    page.get_by_role("button", name="layers").click()
    page.reload()
    expect(page.locator(".branch > :first-child")).to_have_text(["Net", "layers"])

    tab(page, "Timeline").click()
    page.keyboard.press("w")
    page.get_by_role("button", name="Main process").click()
    page.reload()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_enabled()
    expect(page.get_by_role("button", name="Main process", expanded=False)).to_be_visible()


def test_a_spike_leads_to_its_line_and_back_to_the_zoomed_chart(show):
    page = show(whole_run([*[step()] * 10, step({31: 400}), *[step()] * 5]), "run")
    plot = page.get_by_role("img", name="The time of each step").locator(".u-over")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 12 / 20, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 18 / 20, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile("steps-zoom=1[12]"))

    plot.click(position={"x": box["width"] / 2 + 4, "y": 60})  # step 15, of 12 to 18
    expect(page.locator(".selected")).to_contain_text("line_31()")
    page.go_back()
    expect(page.get_by_role("list", name="spikes")).to_have_text("Step 15, 420 ms: train.py:31")
    page.get_by_role("button", name="Reset zoom").click()
    expect(page).not_to_have_url(re.compile("steps-zoom"))


def test_a_link_to_a_line_that_the_run_lacks_says_so(show, steps):
    page = show(steps, "blame?file=train.py&line=70")
    expect(page.get_by_role("alert")).to_contain_text("Nothing at train.py:70")
    expect(page.locator(".selected")).to_have_count(0)
    expect(page.locator(".asked")).to_contain_text("line_70()")
    expect(page.locator(".asked")).to_be_in_viewport()

    page.evaluate("location.hash = 'blame?file=rain.py&line=4'")
    expect(page.get_by_role("alert")).to_contain_text("Nothing at rain.py:4")
    expect(page.locator(".source")).to_have_count(0)
    page.get_by_role("alert").get_by_role("link", name="train.py:4").click()
    expect(page.locator(".selected")).to_contain_text("line_4()")


def test_the_focus_follows_the_keyboard_between_views(show, steps):
    page = show(steps)
    page.keyboard.press("3")
    expect(page.locator(".selected button")).to_be_focused()
    page.keyboard.press("j")
    expect(page.get_by_role("button", name="10", exact=True)).to_be_focused()
    page.keyboard.press("6")
    expect(page.get_by_role("application")).to_be_focused()
    for key in ("/", "m", "Escape"):
        page.keyboard.press(key)
    expect(page.get_by_role("application")).to_be_focused()
    page.keyboard.press("4")
    expect(page.get_by_role("main", name="Modules")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="tree")).to_be_focused()


def test_the_focus_stays_when_its_button_goes(show):
    scene = training()
    scene.texts["train.py"] += "far_away()\n" * 300
    page = show(scene.run(), "blame?file=train.py&line=13")
    page.get_by_role("button", name="Costlier line").press("Enter")
    expect(page.get_by_role("button", name="Costlier line", disabled=True)).to_be_focused()
    page.get_by_role("button", name="382 lines").press("Enter")
    expect(page.locator("main :focus")).to_have_count(1)


def test_the_arrows_reach_every_row(show, many_operators):
    page = show(many_operators, "operators")
    rows = page.locator("tbody tr")
    page.get_by_role("columnheader").last.get_by_role("button").press("Tab")
    expect(rows.first).to_be_focused()
    rows.nth(99).press("ArrowDown")
    page.keyboard.press("Enter")
    expect(rows.nth(100)).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(rows.nth(101)).to_be_focused()
    expect(rows.nth(101)).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.locator(".selected")).to_contain_text("line_2()")


@pytest.mark.parametrize(
    ("view", "query", "first", "second"),
    [
        ("flame", "aten::", "aten::mm6.00 ms", "aten::add_2.00 ms"),
        ("timeline", "aten::mm", "from 2.00 ms", "from 5.00 ms"),
    ],
)
def test_a_search_counts_its_matches_and_steps_through_them(
    show, steps, view, query, first, second
):
    page = show(steps, view)
    found, selection = page.locator("output"), page.locator(".selection")
    page.get_by_role("searchbox").fill(query)
    expect(found).to_contain_text("2 matches")
    page.keyboard.press("Enter")
    expect(selection).to_contain_text(first)
    page.get_by_role("button", name="Next match").click()
    expect(found).to_contain_text("2 of 2 matches")
    expect(selection).to_contain_text(second)
    page.keyboard.press("n")
    expect(selection).to_contain_text(first)
    page.get_by_role("searchbox").fill("nothing like it")
    expect(found).to_have_text("No matches")


def test_a_search_finds_a_line_by_its_text(show, steps):
    page = show(steps, "blame")
    page.get_by_role("searchbox").fill("line_13")
    page.keyboard.press("Enter")
    expect(page.locator("output")).to_have_text("1 of 1 match")
    expect(page.locator(".selected")).to_contain_text("line_13()")
