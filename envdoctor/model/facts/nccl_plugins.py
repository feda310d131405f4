"""The plugins that NCCL will look for, and what will become of each."""

from dataclasses import dataclass

from envdoctor.model.fact import Fact
from envdoctor.model.facts.libraries import LinkProblem
from envdoctor.model.facts.nccl_settings import Setting

__all__ = ["NcclPlugin", "NcclPlugins"]


@dataclass(frozen=True)
class NcclPlugin:
    """One plugin that NCCL tries to open."""

    #: "net", "tuner", "profiler" or "env".
    kind: str
    #: The names that NCCL gives to dlopen, in order.
    tried: tuple[str, ...]
    #: The setting that asks for it. None where NCCL looks for its default name.
    asked_by: Setting | None = None
    #: None if no file has any of those names.
    path: str | None = None
    real_path: str | None = None
    found_by: str | None = None
    build_id: str | None = None
    #: Why dlopen fails.
    problems: tuple[LinkProblem, ...] = ()
    #: The interface versions that the file exports. None if its symbols cannot be read.
    exports: tuple[int, ...] | None = ()
    #: Those that this NCCL looks for. Empty if that is not known.
    accepts: tuple[int, ...] = ()
    #: The libraries that it links against itself.
    needs: tuple[str, ...] = ()
    #: A file that the loader does not find, the plugin or a library that it needs, seen in a vendor's usual folder.
    elsewhere: str | None = None

    @property
    def interface(self) -> int | None:
        """The interface version that NCCL takes: the highest that both know."""
        return max((one for one in self.exports or () if one in self.accepts or not self.accepts), default=None)

    @property
    def loads(self) -> bool:
        return self.path is not None and not self.problems and (self.exports is None or self.interface is not None)


@dataclass(frozen=True)
class NcclPlugins(Fact, key="nccl-plugins"):
    #: In the order in which NCCL tries them. A kind that is switched off, or that this NCCL lacks, has no entry.
    plugins: tuple[NcclPlugin, ...] = ()
    #: Files that are named as net plugins, in the usual places, and that NCCL will not try.
    unused: tuple[str, ...] = ()
    #: The version of the NCCL that the job loads.
    nccl: str | None = None

    def of(self, kind: str) -> list[NcclPlugin]:
        return [plugin for plugin in self.plugins if plugin.kind == kind]

    def loaded(self, kind: str) -> NcclPlugin | None:
        return next((plugin for plugin in self.of(kind) if plugin.loads), None)
