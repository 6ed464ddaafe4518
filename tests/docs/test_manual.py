"""The manual against the product. test_samples.py runs its code."""

import re

import pytest

import meshcoord
from meshcoord_protocol.v1 import agent_pb2, operator_pb2
from tests.docs import reference
from tests.docs.manual import PAGES, command_lines, samples
from tests.support.harness import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# Of Slurm, etcd, Docker, kubectl, Accelerate and the examples, and stand-ins for any flag.
NOT_OURS = {"--signal", "--auto-compaction-retention", "--config_file", "--x-y", "--x_y", "--lr"}
NOT_OURS |= {
    "--runs",
    "--only",
    "--pty",
    "--nodes",
    "--enable-v2",
    "--build-arg",
    "--cascade",
    "--prefix",
    "--tail",
}


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_reference_is_what_the_code_says(path):
    assert path.read_text() == reference.PAGES[path](), "run `make reference`"


@pytest.mark.parametrize("name", [*reference.COMMANDS, "coordinator"])
def test_every_help_has_an_example(name):
    command = reference.COMMANDS.get(name, reference.coordinator)
    assert re.search(rf"Examples?:\n +{name} ", command.help)


@each_page
def test_every_flag_and_command_line_is_real(page):
    flags = {flag for c in reference.COMMANDS.values() for p in c.params for flag in p.opts}
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]*(?![\w*-])", page.read_text()))
    assert named - flags - NOT_OURS - {"--help"} == set()

    for program, *words in command_lines("\n".join(samples(page, "sh|console"))):
        name = program if program == "meshrun" else f"{program} {words.pop(0)}"
        assert reference.COMMANDS[name].make_context(name, words).params


@each_page
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(([\w/-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {str(page.relative_to(ROOT)) for page in PAGES} - {"README.md"}


def test_the_protocol_page_names_every_call_and_message():
    files = (agent_pb2.DESCRIPTOR, operator_pb2.DESCRIPTOR)
    names = [m.name for file in files for s in file.services_by_name.values() for m in s.methods]
    for envelope in (agent_pb2.AgentMessage, agent_pb2.CoordinatorMessage):
        names += [field.message_type.name for field in envelope.DESCRIPTOR.fields]
    text = (ROOT / "docs/protocol.md").read_text()
    assert [name for name in names if f"{name}`" not in text] == []


def test_nothing_is_public_that_the_manual_does_not_name(lab):
    assert {name for name in vars(meshcoord) if name[0] != "_"} <= set(meshcoord.__all__)
    assert all(
        file.name[0] == "_" for file in ROOT.glob("client/meshcoord/*") if file.name != "py.typed"
    )
    code = "import meshcoord; print(*dir(meshcoord.init(groups=False)))"
    members = [name for name in lab.python("-c", code).exits(0).out.split() if name[0] != "_"]
    guide = (ROOT / "docs/client.md").read_text()
    assert [name for name in members if not re.search(rf"`{name}[`(]", guide)] == []
