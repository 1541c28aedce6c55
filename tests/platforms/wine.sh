#!/usr/bin/env bash
# Makes FOLDER/python, which runs this checkout on Python for Windows under Wine.
# It needs `wine` and `micromamba`, and installs nothing outside FOLDER.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
folder=$(realpath -m "${1:?usage: wine.sh FOLDER}")

micromamba create -q -y -p "$folder/root" --platform win-64 -c conda-forge python=3.11
# pip reads markers for the machine that it runs on, and so misses the last two.
"${PYTHON:-python3}" -m pip install -q --upgrade --only-binary=:all: --python-version=3.11 \
    --platform=win_amd64 --target "$folder/root/Lib/site-packages" \
    "${checkout}[hdf5,safetensors,plot,images,special]" \
    pytest pytest-xdist hypothesis pandas colorama tzdata
rm -r "$folder"/root/Lib/site-packages/staticgraph*

# Python comes with Microsoft's C library. It is used in place of Wine's.
cat > "$folder/python" <<END
#!/bin/sh
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe="
export PYTHONPATH="Z:$checkout;Z:$checkout/kernels" WINEPATH="Z:$folder/root/Library/bin"
exec wine "$folder/root/python.exe" "\$@"
END
chmod +x "$folder/python"
