"""Output in the layouts of nccl-tests, made from its format strings, and a program that prints it."""

from pathlib import Path

SPEEDS = {1 << 20: 60.0, 1 << 30: 470.0}


def table(ranks=8, speeds=SPEEDS, wrong="0", root="      -1", after_half="", after_row="", nccl=22809):
    """A whole run. `root=""` gives the layout before August 2022."""
    lines = [
        f"# nccl-tests version 2.19.6 nccl-headers=22803 nccl-library={nccl}",
        "# Using devices",
        *(f"#  Rank {at:2} Group  0 Pid    100 on       node device {at:2} [0000:1a:00] H100" for at in range(ranks)),
        "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong",
    ]
    for size, speed in speeds.items():
        half = f"  {size / speed / 1000:7.1f}  {speed:6.2f}  {speed:6.2f}  {wrong:>6}{after_half}"
        lines.append(f"{size:12}  {size // 4:12}     float     sum{root}{half}{half}{after_row}")
    failed = root and wrong not in ("0", "N/A")
    lines += [f"# Out of bounds values : {'2 FAILED' if failed else '0 OK'}", "# Avg bus bandwidth    : 265 ", "#"]
    return "\n".join(lines) + "\n"


def program(folder, output, then="exit 0"):
    """An all_reduce_perf that notes its arguments and environment in `folder`, and prints `output`."""
    Path(folder, "output").write_text(output)
    path = Path(folder, "all_reduce_perf")
    path.write_text(f'#!/bin/sh\ncd "{folder}"\necho "$@" > arguments\nenv > environment\ncat output\n{then}\n')
    path.chmod(0o755)
    return path
