"""The HTML report, in headless Chromium."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

pytestmark = pytest.mark.slow

HOSTILE = '</script><img src="http://127.0.0.1:9/x" onerror="document.body.remove()"> &amp; <!--'


class Page(HTMLParser):
    """What the page's script has put into `main`."""

    def __init__(self, dom):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(re.search("<main>.*?</main>", dom, re.DOTALL)[0])

    def handle_starttag(self, tag, attrs):
        self.tags.append(".".join([tag, *dict(attrs).get("class", "").split()]))

    def handle_data(self, data):
        self.text += f"{data}\n"


@pytest.fixture
def browse(cli, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs chromium on the PATH")

    def run(*runs, flags=("--dump-dom",)):
        cli("show", *runs, "--html", file := tmp_path / "page.html")
        command = [
            *(chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            *(f"--user-data-dir={tmp_path / 'browser'}", "--enable-logging=stderr", *flags),
        ]
        done = subprocess.run(
            [*command, file.as_uri()], capture_output=True, text=True, timeout=120
        )
        assert "CONSOLE" not in done.stderr  # an exception, or a request that the policy refused
        return done.stdout

    return run


def program(worker):
    for step in range(1, 9):
        worker.report(step, loss=1 / step, **{HOSTILE: float("nan")})
        worker.checkpoints.save(step, {"step": step}).result()
    worker.barrier()
    raise ValueError(HOSTILE)


@pytest.fixture
def runs(run_job, tmp_path):
    for name in "ab":
        keys = {"args": {HOSTILE: name}, "checkpoints": {"directory": str(tmp_path / name)}}
        with pytest.raises(ValueError, match="onerror"):
            run_job(program, name="<b>lm", **keys)
    return tmp_path / "a", tmp_path / "b"


def test_a_run_is_drawn_and_its_text_stays_text(browse, runs):
    page = Page(browse(runs[0]))
    assert page.tags.count("canvas") == page.tags.count("div.attempt") == 2
    assert {"div.fault", "span.pill.failed"} <= set(page.tags)
    assert "img" not in page.tags
    for text in ("<b>lm", f"{HOSTILE}\nNaN at step 8", f"ValueError: {HOSTILE}", "0.125 at step 8"):
        assert text in page.text
    for text in ("ckpt-8", "redone work", "hosts: 2", "raise ValueError(HOSTILE)"):
        assert text in page.text


def test_runs_are_compared(browse, runs):
    page = Page(browse(*runs))
    assert page.tags.count("canvas") == 2
    assert f"Restarts\nargs.{HOSTILE}\n" in page.text


def test_it_follows_the_colour_scheme(browse, runs, tmp_path):
    from PIL import Image, ImageStat

    brightness = []
    for scheme in (0, 1):
        shot = tmp_path / f"{scheme}.png"
        browse(
            runs[0],
            flags=[f"--screenshot={shot}", f"--blink-settings=preferredColorScheme={scheme}"],
        )
        with Image.open(shot) as image:
            brightness += ImageStat.Stat(image.convert("L")).mean
    assert brightness[0] < 50 < 200 < brightness[1]
