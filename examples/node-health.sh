#!/bin/bash
# For slurm.conf: HealthCheckProgram=/path/to/node-health.sh, with HealthCheckNodeState=IDLE.
# Slurm ignores this program's exit code and kills it after 60 s, so it drains the node itself, and in time.
set -euo pipefail
export PATH=${PATH:-/usr/local/bin:/usr/bin:/bin}

# The report's exit code is not enough: only a failure whose action is drain-node is the node's own.
reason=$({ envdoctor check --level quick --timeout 45 --format json 2>/dev/null || true; } | python3 -c '
import json, sys
own = [f for f in json.load(sys.stdin)["findings"] if f["status"] == "fail" and f["action"] == "drain-node"]
print(own[0]["summary"][:200] if own else "")')

if [[ $reason ]]; then
    scontrol update NodeName="${SLURMD_NODENAME:-$(hostname -s)}" State=drain Reason="envdoctor: $reason"
fi
