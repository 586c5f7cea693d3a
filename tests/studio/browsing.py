"""The studio's server, a browser, and the form as a user works it."""

import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from playwright.sync_api import expect, sync_playwright

from ding_llm.config import load_config

_QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# The command, in a process that reports, and is kept from, any connection or look-up of its own.
_WATCHED = """
import sys

def watch(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("REACHED OUT", event, args, flush=True)
        raise OSError("refused")

sys.addaudithook(watch)
from ding_llm.cli import main
sys.exit(main(sys.argv[1:]))
"""
_USERS_OWN = """
[server]
baseUrlPath = "elsewhere"
enableCORS = false
headless = false
[browser]
gatherUsageStats = true
[client]
toolbarMode = "developer"
[theme]
base = "no-such-theme.toml"
"""
# The page of runs looks for news every 2 s, which a test would spend waiting. `lookNow()` makes it look at once.
_LOOK_NOW = """
const every = window.setInterval;
window.setInterval = (call, ms, ...rest) => {
  if (ms === 2000) window.lookNow = call;
  return every(call, ms, ...rest);
};
"""


@contextmanager
def chromium_window():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("DING_LLM_REQUIRE_BROWSER"):
        pytest.skip("needs chromium")
    assert chromium, "DING_LLM_REQUIRE_BROWSER is set, but chromium is not on PATH."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        flags = [*_QUIET.split(), "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
            window = browser.new_context(viewport={"width": 1400, "height": 1000})
            window.set_default_timeout(60_000)
            window.add_init_script(_LOOK_NOW)
            yield window


class Studio(NamedTuple):
    folder: Path
    port: int
    token: str

    def url(self, path=""):
        return f"http://127.0.0.1:{self.port}/{path}?token={self.token}"


@contextmanager
def served(folder, config):
    """The real command. It must reach out to nobody, and end cleanly on Ctrl-C."""
    (folder / ".streamlit").mkdir()
    (folder / ".streamlit/config.toml").write_text(_USERS_OWN)
    own = {"STREAMLIT_SERVER_BASE_URL_PATH": "elsewhere", "STREAMLIT_BROWSER_GATHER_USAGE_STATS": "true"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", _WATCHED, "studio", config, "--port", str(port)]
    with subprocess.Popen(command, cwd=folder, env=os.environ | own, text=True, **streams) as process:
        try:
            assert select.select([process.stdout], [], [], 120)[0], "The studio did not start."
            url = rf"The studio is at http://127.0.0.1:{port}/\?token=(\w{{48}})\n"
            yield Studio(folder, port, re.fullmatch(url, process.stdout.readline())[1])
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "REACHED OUT" not in output
    assert "Traceback" not in output
    socket.create_server(("127.0.0.1", port)).close()


class Form:
    def __init__(self, page):
        self.page = page
        self.yaml = page.get_by_test_id("stCode").last
        self.result = page.locator(".st-key-result")

    def field(self, place):
        return self.page.locator(f'[id="f:{place}"]')

    def messages(self, place):
        return self.page.locator(f'[id="f-messages:{place}"]')

    def type(self, place, text, then="Tab"):
        """Click into a field, and type over what it has."""
        self.field(place).click()
        self.page.keyboard.press("Control+A")
        self.page.keyboard.type(text)
        if then:
            self.page.keyboard.press(then)

    def unfold(self, title):
        summary = self.page.locator("summary").filter(has=self.page.get_by_text(title, exact=True))
        if not summary.evaluate("summary => summary.parentElement.open"):
            summary.click()

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def save_as(self, name):
        self.page.get_by_role("textbox", name="Save as").fill(name)
        self.click("Save")

    def saved(self, name):
        expect(self.result).to_contain_text(f"ding-llm train {name}")
        return load_config(name)

    def load(self, name):
        self.unfold("Open a file")
        self.page.get_by_role("textbox", name="A file on this machine").fill(name)
        self.click("Load")
