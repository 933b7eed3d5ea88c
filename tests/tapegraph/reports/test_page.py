import math
from functools import cache
from itertools import combinations

import pytest

import tapegraph as tg
from tapegraph.reports.estimate import ANY_KERNEL, Calibration, MemorySpeed
from tapegraph.reports.page import html_page
from tests.tapegraph.reports.browser import (
    BROWSER,
    PHONE,
    WIDE,
    box,
    column,
    focus_is_in,
    launched,
    middle,
    overlap,
    rectangles,
    show_all,
    tip,
    trail,
)
from tests.tapegraph.reports.models import blocks, chain, cnn, named, recomputing, without_scopes


@pytest.fixture(scope="module")
def tab():
    """One page for all tests, and the list of its errors and of its requests for anything but a report."""
    with launched() as browser:
        page, problems = browser.new_page(has_touch=True, viewport=WIDE), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: "/report.html" in request.url or problems.append(request.url))
        yield page, problems


@pytest.fixture
def show(tab, tmp_path):
    page, problems = tab
    problems.clear()

    def open_report(report, size=WIDE):
        (path := tmp_path / "report.html").write_text(html_page(report), encoding="utf-8")
        if page.viewport_size != size:
            page.set_viewport_size(size)
        page.goto(path.as_uri())
        return page

    yield open_report
    assert problems == []


@cache
def planned(model):
    tape = model()
    return tg.cost(tape, next(iter(tape.programs)), batch=2, device="cuda")


@cache
def _measured():
    return tg.cost(cnn(), "train", batch=2, device="cuda", measure=True)


@pytest.fixture
def measured(cuda, quick_measurements):
    return _measured()


def test_boxes_have_the_area_of_their_cost_and_all_of_a_box_opens_its_layer(show):
    page = show(report := planned(cnn))
    features, head, first = (box(page, name).bounding_box() for name in ("features", "head", "features/first"))
    flops = {layer.name: layer.flops for layer in report.layers}
    areas = [(each["width"] + 1) * (each["height"] + 1) for each in (features, head)]
    assert areas[0] / areas[1] == pytest.approx(flops["features"] / flops["head"], rel=0.01)
    for across, down in ((0.5, 0.02), (0.1, 0.5), (0.9, 0.9)):
        page.mouse.click(first["x"] + across * first["width"], first["y"] + down * first["height"])
        assert trail(page) == ["train", "features", "first"]
        page.keyboard.press("Escape")
        assert trail(page) == ["train"]


def test_back_closes_a_layer_and_reloading_keeps_it(show):
    page = show(planned(cnn))
    box(page, "CONV2D in features/second").click()
    page.locator("#measures").get_by_role("button", name="Bytes").click()
    page.reload()
    assert trail(page) == ["train", "features", "second"]
    assert page.locator("#measures [aria-pressed=true]").text_content() == "Bytes"
    page.evaluate("() => new Promise((done) => { addEventListener('popstate', () => done()); history.back(); })")
    assert trail(page) == ["train"]


def test_an_open_layer_narrows_every_table_and_lists_the_kernels_that_it_shares(show, measured):
    page = show(measured)
    box(page, "CONV2D in features/first").click()
    inside = [op for op in measured.ops if op.scope == "features/first"]
    indices = {op.index for op in inside}
    assert column(page, "commands", "#") == [str(op.index) for op in inside]
    assert set(column(page, "opcodes", "Opcode")) == {op.name for op in inside}
    assert set(column(page, "phases", "Phase")) == {"forward", "backward"}
    alive = [tensor for tensor in measured.memory.alive_at_peak if tensor.command in indices]
    assert column(page, "tensors", "Layer") == ["features/first"] * len(alive) != []
    assert page.get_by_role("heading", name="Memory of the whole program").is_visible()

    box(page, "RELU_ND in features/first").press("Enter")
    (fused,) = (kernel for kernel in measured.measured.kernels if 1 in kernel.commands)
    assert column(page, "kernels", "#") == [str(fused.index)]
    assert column(page, "kernels", "Commands") == ["0 CONV2D, 1 RELU_ND"]
    assert "1 also fused" in page.locator("#kernels [role=status]").text_content()


def test_short_tables_show_all_rows_on_a_click_and_keep_the_focus(show):
    page = show(report := planned(blocks))
    alive = report.memory.alive_at_peak
    assert len(column(page, "tensors", "Shape")) < len(alive)
    page.locator("#tensors > .more").press("Enter")
    assert focus_is_in(page, "#tensors tbody tr:nth-child(9)")
    assert column(page, "tensors", "Shape") == [" \u00d7 ".join(map(str, each.shape)) or "scalar" for each in alive]
    scopes = ["" if each.command is None else report.ops[each.command].scope for each in alive]
    assert column(page, "tensors", "Layer") == scopes
    page = show(report := planned(cnn))
    show_all(page, "opcodes")
    assert column(page, "opcodes", "Opcode") == [total.name for total in report.opcodes]


def test_a_kernel_s_row_and_dot_lead_to_each_other_and_say_what_bounds_it(show, measured):
    page = show(measured)
    dots = rectangles(page, "#roofline .dot")
    assert all(math.dist(middle(a), middle(b)) > (a["width"] + b["width"]) / 2 - 2.1 for a, b in combinations(dots, 2))
    kernels = sorted(measured.measured.kernels, key=lambda kernel: -kernel.seconds)
    show_all(page, "kernels")
    assert column(page, "kernels", "Bound") == [kernel.bound for kernel in kernels]

    slowest = next(kernel for kernel in kernels if kernel.flops)
    page.locator("#kernels .name button").nth(kernels.index(slowest)).click()
    words = {"launch": "Bound by its launch"}.get(slowest.bound, f"Bound by {slowest.bound}")
    assert words in page.locator("#kernels .details").text_content()
    page.get_by_role("button", name="Show its dot").click()
    assert middle(*rectangles(page, "#roofline .ring")) == pytest.approx(middle(rectangles(page, "#roofline .dot")[0]))

    page.mouse.click(*middle(rectangles(page, "#roofline .dot")[-1]))
    index = page.locator("#readout b").text_content().removeprefix("Kernel ").split(",")[0]
    assert index != str(slowest.index)
    page.get_by_role("button", name="Show its row").click()
    assert page.evaluate("document.activeElement.closest('tr').cells[0].textContent") == index


def test_the_peak_is_marked_with_its_layer(show):
    page = show(report := planned(cnn))
    scope = report.ops[report.memory.peak.command].scope
    assert page.locator("#memory .strong").text_content().endswith(f" in {scope}")
    page.mouse.move(*middle(*rectangles(page, "#memory .peak")))
    kernel = report.memory.timeline.index(report.memory.peak)
    assert f"the peak\nKernel {kernel}, for command {report.memory.peak.command} " in tip(page)
    assert f"at kernel {kernel}, for command" in page.locator("#tensors").text_content()


def test_the_assumed_roof_can_be_changed(show):
    page = show(planned(cnn))
    roof = page.locator("#roofline polyline").get_attribute("points")
    page.locator("#assumed-bytes").fill("7")
    assert page.locator("#roofline polyline").get_attribute("points") != roof


def test_the_filter_knows_products_shapes_and_numbers_and_stays_in_place(show):
    page = show(report := planned(blocks))
    field = page.get_by_label("Filter the commands")
    field.evaluate("field => field.scrollIntoView({ block: 'center' })")
    place = field.bounding_box()
    shaped = [op for op in report.ops if op.shape == [2, 12]]
    for query, wanted in {
        "matmul forward": [op for op in report.ops if op.name == "LINEAR"],
        "4/body": [op for op in report.ops if op.scope == "4/body"],
        "2x12": shaped,
        "(2, 12)": shaped,
        "tanh 2 \u00d7 12": [op for op in shaped if op.name.startswith("TANH")],
    }.items():
        field.fill(query)
        assert column(page, "commands", "#") == [str(op.index) for op in wanted] != []
        assert field.bounding_box() == place


def test_columns_sort_by_their_numbers_and_headings_stay_in_view(show, measured):
    page = show(measured)
    show_all(page, "kernels")
    page.locator("#kernels").get_by_role("button", name="Commands", exact=True).click()
    firsts = [int(text.split()[0]) for text in column(page, "kernels", "Commands") if text != "(none)"]
    assert firsts == sorted(firsts)
    assert firsts[-1] > 10
    for direction in (-1, 1):
        page.locator("#commands").get_by_role("button", name="Bytes").click()
        expected = sorted(measured.ops, key=lambda op: direction * op.bytes)
        assert column(page, "commands", "#") == [str(op.index) for op in expected]
    page.locator("#kernels tbody tr").nth(10).evaluate("row => row.scrollIntoView()")
    heading, (place,) = rectangles(page, "#kernels th")[0], rectangles(page, "#place")
    assert (place["top"], heading["top"]) == pytest.approx((0, place["bottom"]), abs=1)


@pytest.mark.parametrize("names", ["long", "measured"])
def test_a_phone_shows_whole_labels_and_a_name_with_its_cost(show, measured, names):
    page = show(planned(blocks) if names == "long" else measured, PHONE)
    if names == "long":
        page.get_by_label("Filter the layers").fill("name-13")
        page.locator("#layers .name button").click()
        assert len(trail(page)) == 1 + 16
        assert max(each["height"] for each in rectangles(page, "section > p")) < 150
        page.locator("#commands .name button").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for chart in ("#roofline", "#memory"):
        (frame,), labels = rectangles(page, chart), rectangles(page, f"{chart} text")
        assert not any(overlap(a, b) for a, b in combinations(labels, 2))
        assert all(frame["left"] - 1 <= label["left"] and label["right"] <= frame["right"] + 1 for label in labels)
    cut = "nodes => nodes.filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.textContent)"
    assert page.locator(".box, th, td.number, td.share").evaluate_all(cut) == []
    name, cost = (rectangles(page, f"#commands th:has-text('{heading}')")[0] for heading in ("Opcode", "FLOPs"))
    assert 0 < name["left"] < cost["right"] < PHONE["width"]


@pytest.mark.skipif(BROWSER != "chromium", reason="Playwright sends no touches to Firefox")
def test_a_tap_gives_what_hovering_gives(show):
    page = show(planned(cnn))
    for target in ('#treemap [aria-label="LINEAR in head"]', "#roofline .dot", "#memory .peak"):
        page.mouse.move(*(place := middle(rectangles(page, target)[0])))
        hovered = tip(page)
        page.mouse.move(0, 0)
        assert (hovered != "", tip(page)) == (True, "")
        page.touchscreen.tap(*place)
        assert tip(page) == hovered
        page.keyboard.press("Escape")


def test_the_keyboard_reaches_every_chart_and_keeps_its_focus(show):
    page = show(planned(cnn))
    page.locator("#measures button").last.press("Tab")
    assert tip(page).startswith("features\n")
    page.keyboard.press("Enter")
    assert (trail(page), tip(page).split("\n")[0]) == (["train", "features"], "features/second")
    page.keyboard.press("Escape")
    assert focus_is_in(page, '[aria-label="features"]')
    page.locator("#assumed-bytes").press("Tab")
    first = tip(page)
    page.keyboard.press("ArrowRight")
    assert "Bound by" in first != tip(page)
    page.locator("div:has(> #memory)").press("Home")
    assert "Kernel 0, for command 0 CONV2D" in tip(page)


def test_a_tape_without_scopes_is_grouped_by_opcode(show):
    page = show(planned(without_scopes))
    assert page.get_by_role("heading", name="Cost by opcode").is_visible()
    labels = ["linear\n88.9%\n60 commands", "relu nd\n11.1%\n60 commands"]
    assert page.locator(".box").all_text_contents() == labels
    box(page, "RELU_ND").click()
    show_all(page, "commands")
    assert column(page, "commands", "Opcode") == ["RELU_ND"] * 60


def test_estimates_and_recomputation_have_cards_boxes_and_columns(show, monkeypatch):
    device = Calibration(0, MemorySpeed([1, 2], [1e-9, 1e-9]), {ANY_KERNEL: [1e-6, 0, 1]})
    monkeypatch.setattr("tapegraph.reports.cost.calibration_of", lambda target: device)
    page = show(report := recomputing(estimate=True))
    assert page.locator(".cards dt").all_text_contents()[-2:] == ["Recomputed FLOPs", "Estimate"]
    page.locator("#measures").get_by_role("button", name="Recomputed").click()
    repeated = {layer.name for layer in report.layers if layer.recomputed_flops}
    assert set(page.locator(".box.layer").evaluate_all("boxes => boxes.map((box) => box.ariaLabel)")) == repeated
    page.locator("#layers").get_by_role("button", name="Estimate").click()
    slowest_first = sorted((layer for layer in report.layers if layer.name), key=lambda layer: -layer.estimated_seconds)
    assert column(page, "layers", "Layer") == [layer.name for layer in slowest_first]


def test_a_name_stays_text(show):
    name = '</script></title><!--<img src=x onerror="console.log(1)">$data &#%'
    page = show(tg.cost(named(name), name, device="reference"))
    assert page.locator("img").count() == 0
    assert page.title().startswith(name)
    page.locator(".box").first.click(position={"x": 20, "y": 5})
    page.reload()
    assert "/".join(trail(page)[1:]) == name
    assert set(column(page, "commands", "Layer")) == {name}


def test_a_program_without_commands_has_a_page(show):
    page = show(tg.cost(chain(0), "main", device="reference"))
    assert page.locator("#commands [role=status]").text_content().startswith("0 commands")
