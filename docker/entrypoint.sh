#!/bin/sh
# No arguments: serve, and watch /images if it is mounted. `refresh`: index it once. `watch`: only
# watch it. Anything else is a serupa command.
set -eu

images=${IMAGES_MOUNT:-/images}
case ${ENCODER:-} in *.onnx) ENCODER=/models/$ENCODER ;; esac

case ${1:-} in
  "")
    set --
    [ ! -d "$images" ] || set -- --watch "$images" ${ENCODER:+--encoder "$ENCODER"}
    exec serupa serve --host "${LISTEN_HOST:-0.0.0.0}" --port "${LISTEN_PORT:-8000}" "$@"
    ;;
  watch) exec serupa index "$images" --watch ${ENCODER:+--encoder "$ENCODER"} ;;
  # Status 3 means that a safety check blocked some removals; the collection is intact.
  refresh) serupa index "$images" ${ENCODER:+--encoder "$ENCODER"} || [ $? -eq 3 ] ;;
  *) exec serupa "$@" ;;
esac
