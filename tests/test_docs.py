"""The manual's code runs and prints what the pages show, and their links lead somewhere.

Blocks that are fenced as `python` or `sh` run, in the order of the page. Those fenced as `py` or
`bash` are fragments, or need other machines, and do not run. A `text` block that directly follows a
block that runs is its output, in which `...` stands for anything.

The walkthroughs save their pictures in the test's folder: to renew docs/images, pass `--basetemp`.
"""

import contextlib
import io
import re
import shlex
import socket
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import psutil
import pytest
from click.testing import CliRunner
from distributed import Client

import dstack
from dstack.cli.commands import main
from tests.cluster_support import kill

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STEP = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
DECIMAL = re.compile(r"([-+]?\d+\.\d+)")


def shows(shown, printed):
    """Whether the words are the same, and the decimals as close as library versions leave them."""
    pattern, decimals = "", []
    for i, part in enumerate(DECIMAL.split("".join(f"{word} " for word in shown.split()))):
        if i % 2:
            pattern += DECIMAL.pattern
            decimals.append(part)
        else:
            pattern += re.escape(part).replace(re.escape("... "), ".*?")
    found = re.fullmatch(pattern, "".join(f"{word} " for word in printed.split()))
    return found is not None and all(
        float(got) == pytest.approx(float(want), rel=0.05, abs=2 / 10 ** len(want.split(".")[1]))
        for got, want in zip(found.groups(), decimals, strict=True)
    )


def with_free_ports(text):
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        for usual, free in [("8786", one), ("8787", two)]:
            text = re.sub(rf"(:|--port ){usual}", rf"\g<1>{free.getsockname()[1]}", text)
    return text


class Reader(contextlib.ExitStack):
    """Follows a page in this process, and on exit ends all that the page started."""

    def __init__(self):
        super().__init__()
        self.names = {"__name__": "__main__"}
        self.callback(plt.close, "all")

    def python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, self.names)
            finally:
                if isinstance(client := self.names.get("client"), Client):
                    self.callback(client.close)
        return printed.getvalue()

    def sh(self, code):
        return "".join(map(self.command, code.replace("\\\n", "").splitlines()))

    def command(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if arguments[-1] == "&":
            self.callback(end, psutil.Popen([sys.executable, "-m", program, *arguments[:-1]]))
            return ""
        assert program == "dstack"
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output


def end(process):
    kill(process)
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(10)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if STEP.search(text_of(page))], ids=lambda page: page.name
)
@pytest.mark.slow
def test_a_pages_code_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reader() as reader:
        for language, code, shown in STEP.findall(with_free_ports(text_of(page))):
            printed = getattr(reader, language)(code)
            assert not shown or shows(shown, printed), f"{code}\nnow prints\n\n{printed}"


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("Read 9 rows.\nstack    0.842\nforest 0.80\n", True),
        ("stack 0.700\nforest 0.80\n", False),
        ("stack 0.840\nlinear 0.80\n", False),
        ("stack 0.840\nforest 0.80\nlinear 0.70\n", False),
    ],
)
def test_output_may_differ_from_the_page_only_in_spacing_and_last_digits(printed, same):
    assert shows("...\nstack 0.840\nforest 0.80\n", printed) == same


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_manual_mentions_every_public_name():
    manual = " ".join(text_of(page) for page in PAGES if page.name != "api.md")
    assert [name for name in dstack.__all__ if not re.search(rf"\b{name}\b", manual)] == []
