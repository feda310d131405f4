#!/bin/bash
# Fails a CI job, on a runner without a GPU, if the image will not train on the cluster's driver and GPU.
#   ci-gate.sh IMAGE [DRIVER [GPU]]
# Have the CI system collect envdoctor.xml as a JUnit report.
set -euo pipefail

cluster=(--driver "${2:-580.95.05}" --gpu "${3:-H100}")
envdoctor snapshot "$1" --output image.json # the image is read once; keep this file to diff the next build against
envdoctor check image.json "${cluster[@]}" --format junit --output envdoctor.xml || true
envdoctor check image.json "${cluster[@]}"
