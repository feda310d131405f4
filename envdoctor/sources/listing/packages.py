"""Lists of packages, as pip, uv and conda print them."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from urllib.parse import unquote

from envdoctor.model.facts import canonical_name, in_gpu_stack
from envdoctor.sources.listing.paste import Line
from envdoctor.sources.listing.statements import VERSION, Program, Statement, Topic

_NAME = r"[a-z0-9_][\w.-]{0,100}"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.replace("NAME", f"(?P<name>{_NAME})").replace("VERSION", f"(?P<version>{VERSION})"), re.I)


#: Whole lines that can be nothing but a package.
_LINES = [
    (Program.PIP, _pattern(r"NAME ?={2,3} ?VERSION(?: \(from \S+\)| #.*| \\)?")),
    (Program.PIP, _pattern(r"NAME ?@ ?\S+/[\w.]+-VERSION(?:-\d\w*)?-(?:cp|py)\d[\w.]*-\w+-[\w.]+\.whl(?:#\S*)?")),
    (Program.CONDA, _pattern(r"(?:[\w/-]+::)?NAME=VERSION=(?P<build>[\w.+]+)")),
    (Program.CONDA, _pattern(r"https?://\S+/NAME-(?=\d)VERSION-(?P<build>[\w.+]+)\.(?:conda|tar\.bz2)(?:#\w+)?")),
]
#: What `pip freeze` prints for a package whose version it does not give, and what people put for rows they left out.
_GAP = _pattern(r"NAME ?@ ?[\w+]+://\S+|-e \S+|[\[(<]?(?:\.\.\.+|snip|truncated)[\])>]?")
_JSON = _pattern(r'"name": ?"NAME",(?: ?"platform": ?"[\w-]+",)? ?"version": ?"VERSION"')
_SHOWN = _pattern(r"Name: NAME Version: VERSION")

_HEADING = re.compile(
    r"(?:Package|(?:# ?)?Name) Version(?: (?:Editable project location|Location|Build|Channel|Installer))*", re.I
)
#: A build string is a number, a word with a number in it, or the name of a variant.
_BUILD = r"(?P<build>[a-z_.+]*\d[\w.+]*|cpu|cuda|mkl|openblas|main|default|gnu|llvm|<pip>|<develop>)"
_ROWS = [
    (Program.ROWS, _pattern(r"NAME \(?VERSION\)?(?: (?:/|[a-z]:\\).*)?")),
    (Program.CONDA, _pattern(rf"NAME VERSION {_BUILD}(?: \[\w+\])?(?: [\w<][\w:/.<>@-]*)?")),
]
#: In a list without a heading, these are somebody's description of the machine.
_NOT_PACKAGES = {"python", "ubuntu", "debian", "centos", "rhel", "windows", "cuda", "driver", "gcc", "version"}


def package_lines(lines: Sequence[Line]) -> Iterator[Statement]:
    """pip freeze, pip show, pip's JSON, and conda's exports."""
    for index, line in enumerate(lines):
        text = unquote(line.text)
        found = _first_match(_LINES, text) if len(text) < 1000 else None
        if found:
            yield from _package(line, *found)
        elif _GAP.fullmatch(text):
            yield Statement(Program.PIP, line.number, Topic.GAP, "")
        elif text.lower().startswith(("name:", '"name":')):
            joined = " ".join(near.text for near in lines[index : index + 3])
            if match := _SHOWN.match(joined) or _JSON.match(joined):
                yield from _package(line, Program.PIP, match)
        else:
            for match in _JSON.finditer(text):
                yield from _package(line, Program.PIP, match)


def package_tables(lines: Sequence[Line]) -> Iterator[Statement]:
    """pip list and conda list. Without its heading, as after grep, a run of rows counts if it names a GPU package."""
    rows = []
    for line in lines:
        for part in re.split(r" ?\[conda\] ", line.text, flags=re.IGNORECASE):
            text = " ".join(part.replace("|", " ").split())
            if text.strip("-: "):  # not the rule under a heading
                rows.append((Line(line.number, text), _first_match(_ROWS, text) if len(text) < 500 else None))
    headed = False
    for are_rows, group in groupby(rows, key=lambda row: row[1] is not None):
        run = list(group)
        if not are_rows:
            heading = next((line for line, _ in run[-2:] if _HEADING.fullmatch(line.text)), None)
            headed = heading is not None or (headed and len(run) == 1 and len(run[0][0].text.split()) <= 2)
            if heading:
                program = Program.PIP if heading.text.lower().startswith("package") else Program.CONDA
                yield Statement(program, heading.number, Topic.HEADING, "")
            continue
        matches = [(line, *found) for line, found in run if found]
        if headed or any(_is_gpu_package(match["name"]) for _, _, match in matches):
            for line, program, match in matches:
                plausible = "." in match["version"] and match["name"].lower() not in _NOT_PACKAGES
                if headed or program is Program.CONDA or plausible:
                    yield from _package(line, Program.PIP if headed and program is Program.ROWS else program, match)


def _first_match(forms: list[tuple[Program, re.Pattern[str]]], text: str) -> tuple[Program, re.Match[str]] | None:
    return next(((program, match) for program, form in forms if (match := form.fullmatch(text))), None)


def _is_gpu_package(name: str) -> bool:
    return in_gpu_stack(canonical_name(name)) or bool(re.match("pytorch|cudatoolkit|cudnn|nccl|cuda-", name.lower()))


def _package(line: Line, program: Program, match: re.Match[str]) -> Iterator[Statement]:
    name, build = canonical_name(match["name"]), match.groupdict().get("build")
    if program is Program.ROWS and name == "pytorch":
        name = "torch"
    yield Statement(program, line.number, Topic.PACKAGE, match["version"], name)
    if build and name == "pytorch":
        yield Statement(program, line.number, Topic.CONDA_BUILD, build.lower(), match["version"])
