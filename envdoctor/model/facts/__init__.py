"""The built-in facts, one subject a module."""

from envdoctor.model.facts.communication import *  # noqa: F403
from envdoctor.model.facts.gpus import *  # noqa: F403
from envdoctor.model.facts.identity import *  # noqa: F403
from envdoctor.model.facts.libraries import *  # noqa: F403
from envdoctor.model.facts.listing import *  # noqa: F403
from envdoctor.model.facts.network import *  # noqa: F403
from envdoctor.model.facts.packages import *  # noqa: F403
from envdoctor.model.facts.system import *  # noqa: F403
