"""The distributions on the interpreter's sys.path, from their metadata folders."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from urllib.parse import unquote, urlsplit

from envdoctor.model.facts import (
    Interpreter,
    Package,
    Packages,
    Requirement,
    SearchFolder,
    System,
    canonical_name,
    in_gpu_stack,
)
from envdoctor.model.wiring import collector
from envdoctor.sources.filesystem import FileSystem, Target

#: The most that is read of a METADATA file. Its fields come first.
METADATA_LIMIT = 1 << 20


@dataclass(frozen=True)
class Distributions:
    """Every distribution in sys.path's order, with its metadata folder."""

    found: tuple[tuple[Package, str], ...]


@collector
def distributions(target: Target, interpreter: Interpreter) -> Distributions:
    return Distributions(tuple(one for folder in interpreter.search_path for one in _in_folder(target.fs, folder)))


@collector
def packages(target: Target, interpreter: Interpreter, system: System, distributions: Distributions) -> Packages:
    first: dict[str, tuple[Package, str]] = {}
    shadowed = []
    for package, metadata in distributions.found:
        if first.setdefault(package.name, (package, metadata))[1] != metadata:
            shadowed.append(package)
    requires = _Requires(target.fs, {name: metadata for name, (_, metadata) in first.items()}, interpreter, system)
    installed = [
        replace(package, requires=tuple(dict.fromkeys(requires.of(name)))) if in_gpu_stack(name) else package
        for name, (package, _) in sorted(first.items())
    ]
    return Packages(tuple(installed), tuple(shadowed))


def _in_folder(fs: FileSystem, folder: SearchFolder) -> Iterator[tuple[Package, str]]:
    for entry in fs.names(folder.path):
        stem, _, kind = entry.rpartition(".")
        if kind not in ("dist-info", "egg-info") or entry.startswith("~"):  # pip leaves ~orch behind when it is cut off
            continue
        metadata = f"{folder.path}/{entry}"
        name, version, *_ = (*stem.split("-"), "")
        name = canonical_name(name)
        installer = None
        if in_gpu_stack(name) or not version:
            version = next(iter(_fields(fs, metadata, "Version")), version)
            installer = (fs.text(f"{metadata}/INSTALLER", 64) or "").strip() or None
        editable = (
            folder.path if kind == "egg-info" and fs.is_file(f"{folder.path}/setup.py") else _editable(fs, metadata)
        )
        if version:
            yield Package(name, version, folder.path, folder.place, installer, editable), metadata


def _fields(fs: FileSystem, metadata: str, name: str) -> list[str]:
    texts = (fs.text(path, METADATA_LIMIT) for path in (f"{metadata}/METADATA", f"{metadata}/PKG-INFO", metadata))
    head = next(filter(None, texts), "").replace("\r\n", "\n").partition("\n\n")[0]
    return [value.strip() for value in re.findall(rf"^{name}:(.*)", head, re.MULTILINE | re.IGNORECASE)]


def _editable(fs: FileSystem, metadata: str) -> str | None:
    try:
        origin = json.loads(fs.text(f"{metadata}/direct_url.json") or "{}")
        return unquote(urlsplit(origin["url"]).path) if origin["dir_info"]["editable"] else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


class _Requires:
    """Requirements inside the GPU stack, with markers judged for the examined interpreter."""

    def __init__(self, fs: FileSystem, metadata: dict[str, str], interpreter: Interpreter, system: System) -> None:
        self._fs, self._metadata = fs, metadata
        version = interpreter.version or "3.12"
        self._platform = {
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": system.architecture or "x86_64",
            "python_version": ".".join(version.split(".")[:2]),
            "python_full_version": version,
        }

    def of(self, name: str, extras: frozenset[str] | None = None) -> Iterator[Requirement]:
        """With `extras`, only what those add."""
        from packaging import requirements

        for line in _fields(self._fs, self._metadata[name], "Requires-Dist") if name in self._metadata else ():
            wanted = canonical_name(re.split(r"[^\w.-]", line)[0])
            if not in_gpu_stack(wanted) or ("extra" in line) != bool(extras):
                continue
            try:
                parsed = requirements.Requirement(line)
                contexts = [{**self._platform, "extra": extra} for extra in extras or [""] if extra in line]
                if parsed.marker and not any(map(parsed.marker.evaluate, contexts)):
                    continue
            except ValueError:
                continue
            yield Requirement(wanted, str(parsed.specifier), via=name if extras else None)
            if parsed.extras and not extras:
                yield from self.of(wanted, frozenset(parsed.extras))


def module_folder(fs: FileSystem, interpreter: Interpreter, packages: Packages, module: str) -> str | None:
    """The folder of the package that `import module` finds: along sys.path, and then in editable installs."""
    folders = [folder.path for folder in interpreter.search_path]
    folders += [f"{one.editable}{sub}" for one in packages.installed if one.editable for sub in ("", "/python", "/src")]
    return next((f"{folder}/{module}" for folder in folders if fs.is_file(f"{folder}/{module}/__init__.py")), None)
