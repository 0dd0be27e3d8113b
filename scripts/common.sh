# Set-up shared by the scripts in this folder. Each step does nothing when it is already done.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH="$PWD/.venv/bin:$PATH:/usr/sbin:/sbin"

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        # Root leaves no bytecode in a checkout whose owner could not remove it.
        sudo --preserve-env env "PATH=$PATH" PYTHONDONTWRITEBYTECODE=1 "$@"
    fi
}

install_packages() {
    command -v apt-get > /dev/null || die "These scripts need Debian or Ubuntu."
    local name missing=()
    for name; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$name" 2> /dev/null)" = installed ] ||
            missing+=("$name")
    done
    [ "${#missing[@]}" != 0 ] || return 0
    say "Installing ${missing[*]}"
    # One dead third-party source fails the update, and need not stop the install.
    as_root apt-get update -qq || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=120 -o Dpkg::Use-Pty=0 "${missing[@]}" > /dev/null
}

make_venv() {
    # Ubuntu 22.04's default Python is too old, and it has 3.11 beside it.
    local python=python3
    ! grep -qx VERSION_CODENAME=jammy /etc/os-release || python=python3.11
    install_packages ca-certificates debian-archive-keyring gcc iproute2 libc6-dev libseccomp2 \
        e2fsprogs mmdebstrap mount nftables skopeo umoci util-linux xfsprogs "$python-venv" "$@"
    [ -x .venv/bin/pip ] || "/usr/bin/$python" -m venv .venv
}

# Takes pip's arguments. The install is editable, so only a change to these files repeats it.
install_python_packages() {
    local stamp
    stamp=.venv/installed-$(
        { echo "$*"; cat pyproject.toml setup.py constraints.txt src/keiki/engine/container/*.c; } |
            sha256sum | cut -c1-16
    )
    [ ! -e "$stamp" ] || return 0
    say "Installing Keiki and its Python packages into .venv"
    pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable "$@"
    rm -f .venv/installed-*
    touch "$stamp"
}

# Building the images needs only the standard library, so it runs while pip does.
install_keiki() {
    as_root true
    install_python_packages "$@" &
    as_root env PYTHONPATH=src python -uc \
        'from keiki.images import prepare; prepare(progress=lambda step: print(f"    {step}"))' ||
        { wait; die "Run 'sudo .venv/bin/keiki setup' for the cause and its fix."; }
    wait $!
}
