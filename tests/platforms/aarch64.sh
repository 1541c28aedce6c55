#!/usr/bin/env bash
# Makes FOLDER/python, which runs this checkout on aarch64 Linux under qemu-user.
# It needs Debian 12 and no privileges, and installs nothing outside FOLDER.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
folder=$(realpath -m "${1:?usage: aarch64.sh FOLDER}")

unpack_debian() { # ARCHITECTURE FOLDER PACKAGE...
    local architecture=$1 root=$2 state package
    shift 2
    state=$(mktemp -d)
    mkdir -p "$root" "$state"/{lists,archives}/partial
    touch "$state/status"
    local options=(
        -qq -oDebug::NoLocking=1 -oAPT::Sandbox::User="$(id -un)"
        -oAPT::Architecture{,s}="$architecture" -oDir::Cache="$state"
        -oDir::State::Lists="$state/lists" -oDir::State::status="$state/status"
    )
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do dpkg -x "$package" "$root"; done
    rm -r "$state"
}

unpack_debian arm64 "$folder/root" python3.11 libstdc++6 zlib1g libzstd1
unpack_debian "$(dpkg --print-architecture)" "$folder/qemu" qemu-user-static
"${PYTHON:-python3}" -m pip install -q --upgrade --only-binary=:all: --python-version=3.11 \
    --platform=manylinux{2014,_2_27,_2_28}_aarch64 --target "$folder/site" \
    "${checkout}[special]" pytest pytest-xdist
rm -r "$folder"/site/staticgraph*

# qemu gives the guest this script as argv[0], so that sys.executable can start another.
cat > "$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$checkout:$checkout/kernels:$folder/site"
export QEMU_CPU="\${QEMU_CPU:-neoverse-n1}"
exec "$folder/qemu/usr/bin/qemu-aarch64-static" -0 "$folder/python" -L "$folder/root" \\
    "$folder/root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
