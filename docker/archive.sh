#!/bin/sh
# archive.sh FOLDER NAME.tar.gz: pack a server and its libraries as upstream's releases do, with
# NAME.tar.gz.sha256 beside it. FOLDER is an image's /app.
set -eu
folder=$1 name=$(basename "$2")
tar --create --gzip --file "$2" --owner=0 --group=0 --sort=name \
    --transform "s,^\\.,${name%.tar.gz}," --directory "$folder" .
cd "$(dirname "$2")"
sha256sum "$name" >"$name.sha256"
