"""NCCL's plugins and settings, the RDMA stack, and the container's limits."""

__all__: list[str] = []
