#!/bin/sh
# Builds the TensorRT engines ahead of their first use. The options are those of `hydit build`.
set -eu

trt=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
# shellcheck source=/dev/null
if [ -f "$trt/activate.sh" ]; then . "$trt/activate.sh"; fi
PYTHONPATH=$trt/..${PYTHONPATH:+:$PYTHONPATH} exec python3 -m hydit build "$@"
