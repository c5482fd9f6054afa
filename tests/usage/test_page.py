"""The status page in headless Chromium, and the guard that lets it in on a gateway without keys."""

import re

import httpx
import pytest
from selenium.webdriver.common.keys import Keys

from gateway.agent_settings import AGENTS
from gateway.api.status.files import FILES
from gateway.commands.connect import ask
from loadtest.servers import wait_until
from loadtest.workload import agent_body
from tests.operations.support import CHAT, bearer, chat, http, last_event, post, serve, stream
from tests.usage.browser import CHROMIUM, DRIVER, LAPTOP, PHONE, chromium
from tests.usage.team import MARKUP, live

# The lowest contrast between a text and the nearest background behind it, as WCAG measures it.
LOWEST_CONTRAST = """
const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const light = (colour) => {
  pen.fillStyle = colour;
  pen.fillRect(0, 0, 1, 1);
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
};
const style = getComputedStyle;
const behind = (it) => (style(it).backgroundColor === "rgba(0, 0, 0, 0)" ? behind(it.parentNode) : it);
const texts = [...document.querySelectorAll("body *")].filter((it) => it.checkVisibility() && it.innerText);
return Math.min(...texts.map((it) => {
  const ratio = light(style(it).color) / light(style(behind(it)).backgroundColor);
  return Math.max(ratio, 1 / ratio);
}));
"""
OVERFLOWING = """
return [...document.querySelectorAll("html, .card, td, th")]
  .filter((it) => it.checkVisibility() && it.scrollWidth > it.clientWidth + 1).map((it) => it.outerHTML);
"""


@pytest.fixture(scope="module")
def session():
    if not (CHROMIUM and DRIVER):
        pytest.skip("needs chromium and chromedriver")
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(session):
    session.look_as(LAPTOP)
    yield session
    # Requests that fail on purpose are logged under the source "network".
    assert [
        entry for entry in session.get_log("browser") if entry["source"] in ("javascript", "security")
    ] == []


def test_the_page_needs_no_key_and_may_load_nothing_from_elsewhere(team):
    for path in FILES:
        answer = http.get(team.url + path).raise_for_status()
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert set(re.findall(r"https?://[^\s\"]+", answer.text)) <= {"http://www.w3.org/2000/svg"}


def test_a_key_signs_in_and_sees_only_its_own(team, browser):
    first = agent_body(40_000, turns=4) | {"model": "v4", "max_tokens": 4}
    edited = first | {"messages": [{"role": "system", "content": "Be brief."}, *first["messages"][1:]]}
    with httpx.Client(base_url=team.url, headers=bearer("gil"), timeout=60) as one_worker:
        for body in (first, edited):
            one_worker.post(CHAT, json=body).raise_for_status()
    with stream(team, key="hal"):
        browser.open(team.url)
        browser.sign_in("wrong")
        browser.wait_for("does not accept this key")
        browser.sign_in("boss")
        browser.wait_for("hal", "#requests")
        browser.wait_for("The system text changed", "#losses")
        assert browser.text("#health") == "Healthy\n2 of 2 schedulers are ready."
        assert "Not tracked for small," in browser.text("#losses")
        assert re.search(r"Median [\d.]+ m?s", browser.text("#first-token"))

        browser.one("[data-sign-out]").click()
        assert "hal" not in browser.page_source
        browser.sign_in("gil")
        browser.wait_for("gil", "#keys")
        browser.refresh()
        browser.wait_for("You have nothing running")
        assert "hal" not in browser.page_source


def test_names_stay_text_and_the_page_reads_well_on_every_screen(team, browser):
    with stream(team, key="markup"), stream(team, key="__proto__"):
        browser.open(team.url)
        browser.one("#sign-in:not([hidden])")
        browser.look_as(PHONE)
        assert browser.execute_script(OVERFLOWING) == []
        browser.sign_in("boss")
        for part in ("#requests", "#keys"):
            browser.wait_for(MARKUP, part)
            browser.wait_for("__proto__", part)
        assert (browser.title, browser.find_elements("css selector", "main img")) == ("Forebay", [])
        backgrounds = set()
        for size in (LAPTOP, (800, 1000), PHONE):
            for scheme in ("light", "dark"):
                browser.look_as(size, scheme)
                assert browser.execute_script(OVERFLOWING) == []
                assert browser.execute_script(LOWEST_CONTRAST) >= 4.5
                backgrounds.add(browser.one("body").value_of_css_property("background-color"))
        assert len(backgrounds) == 2


def test_by_keyboard_an_admin_reads_a_chart_stops_a_request_and_a_key_and_copies_settings(team, browser):
    wait_until(lambda: not live(team))
    with stream(team, key="ivy") as ivy, stream(team, key="joe") as joe, stream(team, key="joe") as joe_too:
        browser.open(team.url)
        browser.sign_in("boss")
        browser.wait_for("2 running", "#keys")
        browser.tab_to("Time to first token, by the minute")
        browser.press(Keys.HOME)
        assert browser.one("[data-chart]").get_attribute("aria-valuetext").endswith("Median none, 95% none")

        browser.tab_to("Stop this request of ivy")
        before = browser.text("#requests")
        wait_until(lambda: browser.text("#requests") != before)  # the focus outlives a refresh
        browser.press(Keys.ENTER)
        assert (browser.text("#question"), browser.focused()) == ("Stop this request of ivy?", "cancel")
        browser.press(Keys.ESCAPE)
        wait_until(lambda: browser.focused() == "Stop this request of ivy")
        assert len(live(team)) == 3
        browser.press(Keys.ENTER, Keys.TAB, Keys.ENTER)
        browser.wait_for("Stopped 1 request.", "#toast")
        assert "stopped the request" in last_event(ivy)["error"]["message"]

        browser.tab_to("Stop all: 2 requests of joe")
        browser.press(Keys.ENTER, Keys.TAB, Keys.ENTER)
        browser.wait_for("Stopped 2 requests.", "#toast")
        assert all("error" in last_event(each) for each in (joe, joe_too))

    browser.tab_to("claude")
    browser.press(Keys.ARROW_RIGHT, Keys.TAB, Keys.ARROW_DOWN)
    browser.wait_for('model = "v4"', "pre")
    browser.press(Keys.ARROW_UP, Keys.TAB, Keys.ENTER)
    browser.wait_for("Copied.", "#toast")
    assert "boss" not in browser.text("#agents")
    browser.set_permissions("clipboard-read", "granted")
    copied = browser.execute_script("return navigator.clipboard.readText()")
    assert copied == AGENTS["codex"].settings(ask(team.url, "boss"))


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        ("/requests", {"sec-fetch-site": "same-origin"}, 200),
        ("/requests", {"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ("/requests", {"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ("/requests", {"sec-fetch-site": "same-origin", "origin": "https://example.com"}, 403),
        ("/v1/models", {"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ("/requests", {"sec-fetch-site": "same-site"}, 403),
        ("/usage", {"sec-fetch-site": "cross-site"}, 403),
        ("/usage", {"host": "a.example", "origin": "http://a.example", "sec-fetch-site": "same-origin"}, 403),
        ("/", {"sec-fetch-site": "cross-site"}, 200),  # a link in a wiki
        ("/", {"host": "a.example"}, 403),
    ],
)
def test_without_keys_only_the_gateways_own_origin_gets_in(v4_http, path, headers, expected):
    assert v4_http.get(path, headers=headers).status_code == expected


def test_without_keys_the_page_just_opens_and_says_when_the_gateway_is_down_and_back(browser):
    flags = ["--allow-open-access", "--sim-token-ms", 20]
    with serve(*flags) as server:
        named = server.url.replace("127.0.0.1", "gateway.test")
        for url in (server.url, named):
            with stream(server) as running:
                browser.open(url)
                browser.one("[data-stop-request]").click()
                browser.one("dialog [value=stop]").click()
                assert "stopped the request" in last_event(running)["error"]["message"]
        browser.wait_for(f"ANTHROPIC_BASE_URL={named}\n")
        browser.one("[data-copy]").click()
        browser.wait_for("Copied.", "#toast")
        # Anyone's page can have such a name, so it may not generate.
        assert (
            post(server, chat(), headers={"host": "a.example", "origin": "http://a.example"}).status_code
            == 403
        )
    browser.wait_for("The gateway is down", "#health")
    assert browser.title == "The gateway is down · Forebay"
    with serve(*flags, "--port", server.url.rpartition(":")[2]):
        browser.wait_for("Healthy", "#health")
