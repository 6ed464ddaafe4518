"""The manual's pages, and the samples in them."""

import re
import shlex

from tests.support.harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def samples(page, language):
    return re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```", page.read_text())


def command_lines(sample):
    """Those that run one of our programs, each from that word on."""
    for line in sample.replace("\\\n", " ").splitlines():
        if found := re.match(
            r"(?:\$ |\w+=\S+ |\S+\.sh \S+ +)?((?:meshrun|coordinator) [^|]*)", line
        ):
            yield shlex.split(found[1], comments=True)
