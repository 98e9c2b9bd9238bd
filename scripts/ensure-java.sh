#!/bin/sh
# Installs Debian's Java if there is none. Where that is not allowed, prints the line that does.
set -eu

# Spark takes JAVA_HOME over the PATH. `airflow-torch doctor` checks the version.
if [ -n "${JAVA_HOME:-}" ] || command -v java >/dev/null; then
    exit 0
fi

install="apt-get update && apt-get install -y --no-install-recommends default-jre-headless"
if command -v apt-get >/dev/null; then
    if [ "$(id -u)" = 0 ]; then
        DEBIAN_FRONTEND=noninteractive sh -c "$install" && exit 0
    elif sudo -n true 2>/dev/null; then
        sudo -n sh -c "$install" && exit 0
    fi
fi

echo "Spark needs Java 17 or newer, and none is on the PATH. On Debian or Ubuntu, run:" >&2
echo "sudo apt-get update && sudo apt-get install -y default-jre-headless" >&2
exit 1
