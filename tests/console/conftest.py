import pytest

from tests.console.browser import Browser


@pytest.fixture(scope="package")
def chromium(isolation):
    browser = Browser(isolation.new_folder("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def page(chromium, server):
    """The console, signed in. It must end with no complaint, no cookie and no outside request."""
    chromium.open(f"{server.url}/console")
    chromium.fill("#key", f" {server.key} ")
    chromium.press("Enter")
    chromium.find("#app")
    yield chromium
    chromium.evaluate("sessionStorage.clear()")
    cookies = chromium.call("Network.getCookies")["cookies"]
    chromium.open("about:blank")
    complaints, chromium.complaints = chromium.complaints, []
    assert not complaints and not cookies
    fetched = [url for url in chromium.requested if not url.startswith("data:")]
    assert all(url.startswith(server.url) and server.key not in url for url in fetched)
