"""The login for a registry, from where Docker, Podman and enroot keep theirs."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from envdoctor.sources.image.reference import Reference
from envdoctor.util.clock import bounded
from envdoctor.util.errors import InputError
from envdoctor.util.files import read_text

#: Seconds for a credential helper to answer.
HELPER_TIMEOUT = 30
_FILE_LIMIT = 1 << 20


@dataclass(frozen=True)
class Login:
    #: Where it was found.
    origin: str
    #: None for an identity token, which is exchanged in another way than a password.
    user: str | None = field(repr=False)
    secret: str = field(repr=False)


def find_login(reference: Reference, realm: str | None) -> tuple[Login | None, list[str]]:
    """The first login found, and a sentence for each place that could not be asked: a public image needs none."""
    problems: list[str] = []
    for path in [] if reference.user else _docker_files():
        try:
            if login := _docker_login(path, reference):
                return login, problems
        except InputError as error:
            problems.append(str(error))
    try:
        return _enroot_login(reference, realm), problems
    except InputError as error:
        return None, [*problems, str(error)]


def _home(variable: str, default: str) -> str:
    return os.environ.get(variable) or os.path.expanduser(default)


def _docker_files() -> Iterator[str]:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    paths = [
        os.environ.get("REGISTRY_AUTH_FILE"),
        f"{_home('DOCKER_CONFIG', '~/.docker')}/config.json",
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
        f"{_home('XDG_CONFIG_HOME', '~/.config')}/containers/auth.json",
    ]
    return (path for path in paths if path and os.path.isfile(path))


def _docker_login(path: str, reference: Reference) -> Login | None:
    """Podman also keeps logins for a namespace, of which the longest counts. The SDK would take the host's first."""
    import docker.auth

    helper, host = None, reference.host
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a helper that is not installed, which then raises
            config = docker.auth.load_config(path)
            if keys := [key for key in config.auths if f"{host}/{reference.repository}/".startswith(f"{key}/")]:
                config.add_auth(host, config.auths[max(keys, key=len)])
            helper = config.get_credential_store(host) if isinstance(config, docker.auth.AuthConfig) else None
            entry = bounded(lambda: config.resolve_authconfig(host), HELPER_TIMEOUT)
            found = {key.lower(): value for key, value in (entry or {}).items()}
    except Exception as error:  # the SDK lets any error of a malformed file through, and its text may hold a secret
        culprit = (
            f"docker-credential-{helper}, named in {path}, failed or is missing" if helper else f"{path} is malformed"
        )
        raise InputError(f"No login could be looked up, as {culprit}.") from error
    if found.get("identitytoken"):
        return Login(path, None, found["identitytoken"])
    return Login(path, found["username"], found["password"]) if found.get("password") else None


def _enroot_login(reference: Reference, realm: str | None) -> Login | None:
    """enroot's file has one netrc entry a line, for the registry or its token service, without their ports."""
    folder = os.environ.get("ENROOT_CONFIG_PATH") or f"{_home('XDG_CONFIG_HOME', '~/.config')}/enroot"
    path = Path(folder, ".credentials")
    if not os.path.isfile(path):
        return None
    entries = re.findall(r"^\s*machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(.*\S)", read_text(path, _FILE_LIMIT), re.M)
    hosts = [reference.host, urlsplit(f"//{reference.host}").hostname, urlsplit(realm or "").hostname]
    for host in hosts:
        for machine, user, password in entries:
            if machine.lower() == host and reference.user in (None, user):
                return Login(str(path), user, _password(password, path))
    return None


def _password(text: str, path: Path) -> str:
    """enroot gives a password that starts with `$` to a shell. Variables are filled in here, but no command is run."""
    if not text.startswith("$"):
        return text.split()[0]
    variable = re.fullmatch(r"\$\{?(\w+)\}?", text)
    if variable is None:
        raise InputError(f"The password in {path} is a command, which is not run. Put its output in a $VARIABLE.")
    if variable[1] not in os.environ:
        raise InputError(f"The password in {path} is a variable that is not set.")
    return os.environ[variable[1]]
