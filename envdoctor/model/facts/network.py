"""NCCL's plugins and settings, the RDMA stack, and the container's limits."""

# ruff: noqa: F403
from envdoctor.model.facts.container import *
from envdoctor.model.facts.interfaces import *
from envdoctor.model.facts.nccl_plugins import *
from envdoctor.model.facts.nccl_settings import *
from envdoctor.model.facts.rdma import *
