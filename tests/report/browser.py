"""A page in headless Chromium or Firefox."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

_BROWSERS = {
    "chromium": (["chromium", "chromium-browser", "google-chrome"], "chromedriver"),
    "firefox": (["firefox-esr", "firefox"], "geckodriver"),
}


def launch(name):
    """With both paths given, Selenium downloads nothing."""
    programs, driver = _BROWSERS[name]
    program = next(filter(None, map(shutil.which, programs)), None)
    if not program or not shutil.which(driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} or {driver} is not on PATH")
    options = webdriver.FirefoxOptions() if name == "firefox" else webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = program, True
    options.add_argument("--headless")
    if name == "firefox":
        return webdriver.Firefox(options, webdriver.FirefoxService(shutil.which(driver)))
    for argument in ("--no-sandbox", "--disable-dev-shm-usage"):  # which a container needs
        options.add_argument(argument)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which(driver)))


class Page:
    def __init__(self, driver):
        self.driver = driver

    def resize(self, width):
        size = {"width": width, "height": 900}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=size)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def text(self, selector):
        return self.one(selector).get_property("textContent")

    def each(self, selector, expression):
        """The value of a JavaScript expression of `x`, for each element."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(x => {expression})"
        return self.driver.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "x.textContent")

    def point_at(self, element):
        """Firefox's driver refuses to click an SVG group, but not to click where it is."""
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        webdriver.ActionChains(self.driver, duration=0).click(element).perform()

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def wait_for(self, selector, text):
        WebDriverWait(self.driver, 20, 0.02).until(lambda _: any(text in x for x in self.texts(selector)))

    def open_all(self, selector):
        for summary in self.all(f"{selector} summary"):
            summary.click()
        empty = f"{selector} details[open] > summary:only-child"
        WebDriverWait(self.driver, 20, 0.02).until(lambda _: not self.all(empty))
