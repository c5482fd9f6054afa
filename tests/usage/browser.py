"""Headless Chromium, by way of the `chromedriver` that is installed. Nothing is downloaded."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from loadtest.servers import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")
LAPTOP, PHONE = (1280, 800), (375, 740)
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--disable-dev-shm-usage", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    # A name for this machine that browsers do not trust as they trust localhost. No other is looked up.
    "--host-resolver-rules=MAP gateway.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser(webdriver.Chrome):
    """One tab, with the steps that a reader of the status page takes."""

    def look_as(self, size, scheme="light", scale=1):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": scale, "mobile": size == PHONE}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def open(self, url):
        self.get(f"{url}/health")
        self.execute_script("sessionStorage.clear()")
        self.get(url)

    def sign_in(self, key):
        wait_until(lambda: self.focused() == "secret")
        self.press(key, Keys.ENTER)

    def one(self, selector):
        return wait_until(lambda: self.find_elements("css selector", selector))[0]

    def text(self, selector="body"):
        return self.execute_script("return document.querySelector(arguments[0]).innerText", selector)

    def wait_for(self, text, selector="body"):
        try:
            wait_until(lambda: text in self.text(selector))
        except TimeoutError:
            raise AssertionError(f"{text!r} is not in {self.text(selector)!r}") from None

    def press(self, *keys):
        webdriver.ActionChains(self, duration=0).send_keys(*keys).perform()

    def focused(self):
        return self.execute_script(
            "const it = document.activeElement; return it.ariaLabel || it.id || it.value || it.textContent"
        )

    def tab_to(self, name):
        for _ in range(40):
            self.press(Keys.TAB)
            if self.focused() == name:
                return
        raise AssertionError(f"the Tab key does not reach {name!r}")


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):  # or it does not start as root
        options.add_argument(flag)
    with Browser(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser
