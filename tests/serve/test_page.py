"""The chat page, in Chromium."""

import shutil
import time

import pytest
from live_server import dictate, serving, wait_until

from pymoe.generation.sampler import Sampler

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
if not CHROMIUM:
    pytest.skip("Chromium is not installed", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>é</b> &amp;"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def test_a_conversation_with_a_change_of_schedule(page, monkeypatch):
    with serving() as live:
        dictate(monkeypatch, live.model, f"<think>{MARKUP}</think>{MARKUP}")
        requests = []
        page.on("request", lambda request: requests.append(request))
        page.goto(live.url)
        expect(page.locator("#model")).to_have_text("small")
        say(page, MARKUP)
        expect(page.locator("footer")).to_contain_text("tokens/s")
        expect(page.locator(".user, details div, .content")).to_have_text([MARKUP] * 3)
        assert page.locator("main img, main b").count() == 0 and page.title() == "small"

        page.fill("#schedule", "99")
        say(page, "Again")
        expect(page.locator("#error")).to_contain_text("cannot run 99 experts")
        expect(page.locator("#message")).to_have_value("Again")
        page.fill("#count", "1")
        page.click("#send")
        expect(page.locator("footer").nth(1)).to_contain_text("experts: 1")
        body = requests[-1].post_data_json
        assert (body["expert_layers"], [m["content"] for m in body["messages"]]) == ("1", [MARKUP, MARKUP, "Again"])
        assert all(request.url.startswith(live.url) for request in requests)
        page.click("#clear")
        expect(page.locator("article")).to_have_count(0)


def test_a_key_live_speed_and_stopping(page, monkeypatch):
    with serving(api_key="sesame", ctx_size=1 << 20) as live:
        [letter] = live.model.tokenize("x")
        monkeypatch.setattr(Sampler, "sample", lambda *_: time.sleep(0.005) or letter)
        page.goto(live.url)
        page.fill("#key", "sesame")
        page.press("#key", "Tab")
        expect(page.locator("#model")).to_have_text("small")
        say(page, "Go on")
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        assert live.model.activity.running
        page.click("#send")
        expect(page.locator("#send")).to_have_text("Send")
        wait_until(lambda: not live.model.activity.running)
        expect(page.locator(".content")).to_contain_text("xxx")


def test_markdown_a_system_message_and_a_reload(page, monkeypatch):
    reply = f"**Bold** [a](javascript:alert(1)) ![b](http://127.0.0.1:9/b.png)\n\n```\n{MARKUP}\n```\n\n|x|\n|-:|\n|{MARKUP}|"
    with serving() as live:
        dictate(monkeypatch, live.model, reply)
        requests = []
        page.on("request", lambda request: requests.append(request))
        page.goto(live.url)
        page.fill("#system", "Be brief.")
        say(page, "Hello")
        expect(page.locator("#send")).to_have_text("Send")
        expect(page.locator("footer")).to_have_count(1)
        for _ in range(2):
            expect(page.locator(".content").locator("strong, pre, td")).to_have_text(["Bold", MARKUP, MARKUP])
            assert page.locator("main img, main b, a[href^=javascript]").count() == 0 and page.title() != "run"
            expect(page.locator("#system")).to_have_value("Be brief.")
            page.reload()
        say(page, "Again")
        expect(page.locator("footer")).to_have_count(1)
        body = [request.post_data_json for request in requests if "completions" in request.url][-1]
        assert [message["content"] for message in body["messages"]] == ["Be brief.", "Hello", reply, "Again"]
        assert all(request.url.startswith(live.url) for request in requests)
