"""The studio as a user meets it: the real command, in a real browser."""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest
import tiny

from ding_llm.cli import main

pytestmark = pytest.mark.browser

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


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("DING_LLM_REQUIRE_BROWSER"):
        pytest.skip("needs chromium")
    assert chromium, "DING_LLM_REQUIRE_BROWSER is set, but chromium is not on PATH."
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = [*_QUIET.split(), "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
            yield browser


@pytest.fixture
def studio(browser):
    Path(".streamlit").mkdir()
    Path(".streamlit/config.toml").write_text(_USERS_OWN)
    own = {"STREAMLIT_SERVER_BASE_URL_PATH": "elsewhere", "STREAMLIT_BROWSER_GATHER_USAGE_STATS": "true"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", _WATCHED, "studio", "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | own, text=True, **streams) as process:
        try:
            assert select.select([process.stdout], [], [], 120)[0], "The studio did not start."
            url = rf"The studio is at http://127.0.0.1:{port}/\?token=(\w{{48}})\n"
            yield process, port, re.fullmatch(url, process.stdout.readline())[1]
        finally:
            process.kill()


def _model_that_says(words):
    """Its letters are replaced by `words`, so a random reply is full of them."""
    folder = Path(tiny.save_model("model"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for letter, word in zip("abcdefgh", words, strict=False):
        vocabulary[word] = vocabulary.pop(letter)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def _socket_status(port, **headers):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/_stcore/stream", headers=upgrade | {"Sec-WebSocket-Key": "A" * 22 + "=="} | headers)
    with connection.getresponse() as response:
        connection.close()
        return response.status


def test_from_the_form_to_a_reply_shown_as_text(browser, studio):
    from playwright.sync_api import expect

    process, port, studio_token = studio
    home = f"http://127.0.0.1:{port}"
    words = ["<script>window.ran=1</script>", "**bold**", f"![i]({home}/leak.png)", f'<img src="{home}/leak.png">']
    name = "**mine** <b>$x$"
    tiny.write_jsonl("problems.jsonl", tiny.rows())
    page, asked = browser.new_page(viewport={"width": 1400, "height": 1000}), []
    page.on("request", lambda request: asked.append(request.url))
    page.on("websocket", lambda connection: asked.append(connection.url.replace("ws:", "http:")))
    page.set_default_timeout(60_000)
    expect.set_options(timeout=60_000)

    page.goto(f"{home}/?token={studio_token}")
    expect(page.get_by_text("Set model.path to")).to_be_visible()
    expect(page.get_by_text("Deploy")).to_have_count(0)
    fields = {"model.path": _model_that_says(words), "data.path": "problems.jsonl", "train.steps": "2"}
    save = page.get_by_role("button", name="Save", exact=True)
    place = save.bounding_box()
    for key, value in (fields | {"out": f"runs/{name}"}).items():
        field = page.get_by_role("textbox", name=re.compile(rf"`{key}`"))
        field.fill(value)
        field.press("Enter")
        expect(page.get_by_test_id("stCode")).to_contain_text(f"{key.rpartition('.')[2]}: {value}")
    assert save.bounding_box() == pytest.approx(place, abs=3)  # If it moved while pressed, the click would be lost.
    page.get_by_role("textbox", name=re.compile("`rollout.max_new_tokens`")).fill("12")  # With no Enter.
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.suggested_filename == "config.yaml"
    assert "max_new_tokens: 12" in (downloaded := download.value.path().read_text())
    page.get_by_role("textbox", name=re.compile("`train.lr`")).fill("1e-5")
    save.click()
    expect(page.get_by_text("ding-llm train config.yaml")).to_be_visible()
    assert Path("config.yaml").read_text() == downloaded.replace("steps: 2\n", "steps: 2\n  lr: 1.0e-05\n")

    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_text("There is no run in")).to_be_visible()
    assert main(["train", "config.yaml"]) == 0
    expect(page.locator(".summary td").nth(3)).to_have_text("2")  # With no click and no reload.
    expect(page.locator(".summary td").first).to_contain_text(name)
    expect(page.get_by_test_id("stVegaLiteChart").locator("svg, canvas").first).to_be_visible()
    page.get_by_text("Show tokens").click()
    for word in words:
        expect(page.locator(".d-row .d-body").filter(has_text=word).first).to_be_visible()
    token = page.locator(".d-action").filter(has_text=words[0]).first
    expect(token).to_be_visible()
    assert re.search(r"mask 1, log-prob -\d", token.get_attribute("title"))
    assert page.evaluate("window.ran") is None
    expect(page.get_by_test_id("stMain").locator("script, img, strong")).to_have_count(0)
    expect(page.get_by_test_id("stException")).to_have_count(0)
    assert asked
    assert [url for url in asked if not url.removeprefix("blob:").startswith(f"{home}/") or "leak" in url] == []

    cookie = f"ding-llm-studio-{port}={studio_token}"
    page.reload()
    expect(page.locator(".summary td").first).to_contain_text(name)
    assert _socket_status(port, Origin=home) == _socket_status(port, Origin=home, Cookie=cookie[:-1]) == 403
    assert _socket_status(port, Origin=home, Cookie=cookie) == 101
    assert _socket_status(port, Cookie=cookie, Origin="http://other.invalid") == 403
    assert _socket_status(port, Cookie=cookie, Origin="http://other.invalid", Host="other.invalid") == 403

    process.send_signal(signal.SIGINT)  # While the page is open.
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0
    assert "REACHED OUT" not in output
    assert "Traceback" not in output
    socket.create_server(("127.0.0.1", port)).close()
