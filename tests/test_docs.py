"""The commands, options, names, files and links that the documentation shows exist."""

import functools
import inspect
import pkgutil
import re
import shlex

import click
import pytest
import yaml
from markdown_it import MarkdownIt

import relightbench
from relightbench.cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("*s/README.md"))]
SOURCE_DIRECTORIES = ("relightbench", "baselines", "speed", "submissions", "tests")
COMPOSED_NAME = re.compile(r"RELIGHTBENCH_\w+_URL|guide_(direction|temperature)")
THIRD_PARTY_NAMES = {"from_pretrained", "shadow_params"}
for_each_page = pytest.mark.parametrize(
    "page", PAGES, ids=[page.relative_to(ROOT).as_posix() for page in PAGES]
)


@functools.cache
def parse_tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def list_inline_code(page):
    return [token.content for token in parse_tokens(page) if token.type == "code_inline"]


def list_code_blocks(page, *languages):
    tokens = parse_tokens(page)
    return [token.content for token in tokens if token.type == "fence" and token.info in languages]


def list_anchors(page):
    tokens = parse_tokens(page)
    headings = [
        tokens[index + 1].content
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_options(command):
    parameters = command.get_params(click.Context(command))
    options = {name for option in parameters for name in (*option.opts, *option.secondary_opts)}
    return options.union(*map(list_options, getattr(command, "commands", {}).values()))


@functools.cache
def read_source_words():
    paths = [path for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("*.py")]
    text = "\n".join(path.read_text() for path in (*paths, ROOT / "pyproject.toml"))
    return set(re.findall(r"\w+", text))


@for_each_page
def test_commands_accept_the_options_shown_with_them(page):
    blocks = [block.replace("\\\n", " ") for block in list_code_blocks(page, "sh", "console")]
    for text in (*blocks, *list_inline_code(page)):
        for line in re.findall(r"(?:^|&& |\$ )relightbench ([a-z][^\n&|>]*)", text, re.MULTILINE):
            command = main
            words = shlex.split(line, comments=True)
            while isinstance(command, click.Group) and words:
                assert words[0] in command.commands, line
                command = command.commands[words.pop(0)]
            options = {word.partition("=")[0] for word in words if word.startswith("--")}
            assert options <= list_options(command), line


@for_each_page
def test_options_in_the_text_exist(page):
    shown = {
        match[0] for code in list_inline_code(page) if (match := re.match(r"--[a-z][\w-]*", code))
    }
    scripts = [*ROOT.glob("speed/*.py"), *ROOT.glob("submissions/*.py")]
    script_options = re.findall(r'"(--[\w-]+)', "".join(path.read_text() for path in scripts))
    assert shown - list_options(main) - set(script_options) == set()


@for_each_page
def test_python_names_exist(page):
    code = "\n".join([*list_inline_code(page), *list_code_blocks(page, "python")])
    dotted_names = set(re.findall(r"\brelightbench(?:_baselines)?(?:\.\w+)+", code))
    for module, names in re.findall(r"^from (relightbench\S*) import (.+)", code, re.MULTILINE):
        dotted_names |= {f"{module}.{name}" for name in names.split(", ")}
    for name in dotted_names - {"relightbench.baselines"}:  # That is an entry-point group.
        pkgutil.resolve_name(name)
    # Any other identifier must occur in the source, which catches a rename.
    identifiers = {
        identifier
        for code in list_inline_code(page)
        if (match := re.fullmatch(r"([\w.]+)\(.*\)|([A-Za-z]+(?:_[A-Za-z]+)+)", code))
        for identifier in filter(None, (match[1] or match[2]).split("."))
    }
    unknown = identifiers - read_source_words() - THIRD_PARTY_NAMES
    assert {name for name in unknown if not COMPOSED_NAME.fullmatch(name)} == set()


@for_each_page
def test_links_and_source_paths_exist(page):
    for token in parse_tokens(page):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and "://" not in target:
            relative_path, _, anchor = target.partition("#")
            path = page.parent / relative_path if relative_path else page
            assert path.exists(), target
            assert not anchor or anchor in list_anchors(path), target
    for code in list_inline_code(page):
        if re.fullmatch(r"[\w/]+/\w+\.(py|js|css)", code):
            roots = (ROOT, ROOT / "relightbench", ROOT / "baselines/relightbench_baselines")
            assert any((root / code).exists() for root in roots), code


def test_api_reference_lists_every_export_with_its_parameters():
    first_cells = re.findall(
        r"^\| `([\w.]+)(?:\((.*?)\))?` ", (ROOT / "docs/api.md").read_text(), re.M
    )
    assert set(dir(relightbench)) - {"__version__"} <= {name for name, _ in first_cells}
    for name, parameters in first_cells:
        if parameters and name.partition(".")[0] in dir(relightbench):
            signature = inspect.signature(pkgutil.resolve_name(f"relightbench:{name}"))
            expected = [parameter for parameter in signature.parameters if parameter != "self"]
            assert re.findall(r"\w+", parameters) == expected, name


def test_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in list_code_blocks(ROOT / "docs/python.md", "python"):
        exec(example, {})
    assert "(1, 'unet (steps=5)')" in capsys.readouterr().out


def test_citation_and_changelog_name_the_current_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert citation["version"] == relightbench.__version__
    assert f"\n## {relightbench.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
