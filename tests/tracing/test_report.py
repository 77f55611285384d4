"""The HTML report, in a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from golden_models import model_path

import pymoe

TEXT = 'a </script><!-- <script>document.title="x"</script> <img src=x> &amp; $data\n\u2028é'


@pytest.fixture(scope="module")
def trace():
    model = pymoe.load(model_path("deepseek3"), threads=1)
    schedule = model.make_schedule(f"{len(model.schedule) - 1}:0", floor=0.2)
    found = model.trace(TEXT, schedule, max_tokens=3, temperature=0)
    # Markup that a single token holds is the harder case.
    return replace(found, model_name=TEXT, pieces=[TEXT, *found.pieces[1:]])


@pytest.fixture(scope="module")
def page(trace, tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    trace.save(path := tmp_path_factory.mktemp("report") / "report.html")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_context(offline=True).new_page()
        problems, requests = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert (problems, requests) == ([], [path.as_uri()])


def test_the_source_holds_none_of_the_text_s_markup(trace, tmp_path):
    trace.save(tmp_path / "report.html")
    source = (tmp_path / "report.html").read_text("utf-8")
    assert source.count("</script") == 2 and "<img" not in source and "<!--" not in source


def test_markup_stays_text(page, trace):
    assert page.locator("#text span").all_text_contents() == trace.pieces
    assert page.locator("#title").text_content() == f"Routing in {TEXT}"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.locator("#text .generated").count() == len(trace.tokens) - trace.prompt_length > 0


def test_clicks_and_keys_show_a_token_s_path(page, trace):
    def shown():
        return page.eval_on_selector_all(
            "#path > div", "rows => rows.map(row => [...row.querySelectorAll('button')].map(b => +b.textContent))"
        )

    def path(position):
        return [picks[position][picks[position] >= 0].tolist() for picks in trace.experts.values()]

    page.locator("#text span").nth(7).click()
    assert shown() == path(7) and page.locator("#marks circle").count() == sum(map(len, path(7)))
    page.keyboard.press("ArrowRight")
    assert shown() == path(8) != path(7)


def test_the_map_shows_the_load_and_a_cell_its_tokens(page, trace):
    load = np.concatenate(list(trace.load.values()))
    shares = page.eval_on_selector_all(".cell", "cells => cells.map(cell => +cell.style.getPropertyValue('--share'))")
    np.testing.assert_allclose(shares, load / load.max())

    layer = min(trace.experts)
    expert = int(np.argsort(trace.load[layer])[-2])
    page.locator(f".cell[data-row='0'][data-expert='{expert}']").click()
    assert page.locator("#expert-title").text_content() == f"Expert {expert} of layer {layer}"
    assert f"Ran for {trace.load[layer][expert]} of" in page.locator("#expert-summary").text_content()

    weights, tokens = (trace.weights[layer] * (trace.experts[layer] == expert)).sum(axis=1), np.array(trace.tokens)
    favourite = max(set(trace.tokens), key=lambda id: weights[tokens == id].sum() / (1 + (tokens == id).sum()))
    page.locator("#favourites button").first.click()
    assert page.locator("#text .chosen").get_attribute("title").endswith(f"id {favourite}")
