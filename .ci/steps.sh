# Sourced by .ci/run and .ci/nightly. It sets up .venv, and defines `step` and `all_passed`.
export HF_HUB_DISABLE_TELEMETRY=1 FSDPFIX_STACKS_REQUIRED=1 FSDPFIX_DEVICE_REQUIRED=1
unset PYTHONDONTWRITEBYTECODE # uv compiles nothing, so every process would compile its imports
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

python=$(bash scripts/setup.sh test,quantized,torchao,methods)
bash scripts/setup.sh lint,matrix >/dev/null
bin=$(dirname "$python")
export PATH=$PATH:$bin

if ! command -v g++ >/dev/null; then # the simulated device is compiled
    micromamba create -q -y -p "$logs/compiler" -c conda-forge gxx=12 # no newer than libstdc++
    PATH=$PATH:$logs/compiler/bin
fi

# Runs a command, and shows its output in one piece: the end of it, or all if it failed.
step() {
    local log start=$SECONDS
    log=$(mktemp -p "$logs")
    if "$@" >"$log" 2>&1; then
        printf '== passed in %d s: %s\n%s\n' $((SECONDS - start)) "$*" "$(tail -n 3 "$log")"
    else
        printf '== FAILED in %d s: %s\n%s\n' $((SECONDS - start)) "$*" "$(cat "$log")"
        touch "$logs/failed"
    fi
}

all_passed() {
    wait
    [[ ! -e $logs/failed ]]
}
