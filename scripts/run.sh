#!/bin/sh
# `make run`: watch IMAGES, or else the generated sample, and serve it. Each directory has its own collection.
set -eu

if [ -z "$IMAGES" ]; then
  IMAGES=.collections/generated-sample
  [ -d "$IMAGES" ] || "$BIN/serupa" sample "$IMAGES"
  SERUPA_COLLECTION=.collections/sample
else
  # Not every shell expands the tilde in IMAGES=~/Pictures.
  case $IMAGES in "~" | "~/"*) IMAGES=$HOME${IMAGES#"~"} ;; esac
  real_path=$( (cd -- "$IMAGES" 2>/dev/null && pwd -P) || printf %s "$IMAGES")
  SERUPA_COLLECTION=.collections/$(printf '%s\n' "$real_path" | cksum | cut -d' ' -f1)
fi
export SERUPA_COLLECTION

exec "$BIN/serupa" serve --port "$PORT" --watch="$IMAGES"
