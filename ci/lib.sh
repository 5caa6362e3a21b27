# Sourced by the scripts beside it.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
ENVS=${ENVS:-$ROOT/.envs}
# As the plugin lists them. The first of each host is the default.
read -ra SUPPORTED_HOSTS < <(PYTHONPATH=$ROOT/src python3 -c '
from atom_plugin.hosts import sglang, vllm
print(*(f"{host.package}-{each}" for host in (vllm.HOST, sglang.HOST) for each in host.supported))')
HOST_FREE=(tests/{cli,kernels,models,quantised,scheduling,speculation} tests/test_{activation,machine}.py)

# Without cached bytecode, every start of a host compiles thousands of files again.
unset PYTHONDONTWRITEBYTECODE

if ! command -v uv >/dev/null; then
    if [[ ! -x $ENVS/uv/bin/uv ]]; then
        python3 -m venv "$ENVS/uv" && "$ENVS/uv/bin/pip" install --quiet uv >&2
    fi
    uv() { "$ENVS/uv/bin/uv" "$@"; }
fi

default_version() { # HOST: prints HOST-VERSION
    local each
    for each in "${SUPPORTED_HOSTS[@]}"; do [[ $each == "$1"-* ]] && echo "$each" && return; done
}

lint() { # BIN
    local status=0
    "$1/black" --check --quiet --diff . || status=1
    "$1/ruff" check --quiet . || status=1
    "$1/lint-imports" >/dev/null || { "$1/lint-imports" || status=1; }
    "$1/mypy" || status=1
    "$1/python" -m ci.evaluation.catalogue >/dev/null || status=1
    return $status
}

pytest_under_both() { # BIN BIN [ARGUMENT...]: one host may have nothing to run, but not both
    local second codes= pytest=(-m pytest -q -p no:cacheprovider "${@:3}")
    second=$(mktemp)
    # Side by side, since most of the time goes to imports on one core. So nothing may spin.
    export OMP_WAIT_POLICY=PASSIVE
    "$2/python" "${pytest[@]}" >"$second" 2>&1 &
    "$1/python" "${pytest[@]}" && codes+=0 || codes+=$?
    wait $! && codes+=0 || codes+=$?
    cat "$second" && rm "$second"
    [[ $codes =~ ^(00|05|50)$ ]]
}
