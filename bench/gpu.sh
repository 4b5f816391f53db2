#!/usr/bin/env bash
# Runs the GPU tests and benchmarks from a bare checkout: no install, no network.
#
#   bench/gpu.sh OUTPUT_DIRECTORY [STAGE...]      (default: demo kernels headline)
#
# docs/benchmarks.md lists the stages. The stages of one command share its timeout.
#
#   TIMEOUT_SECONDS=500    the time until the running stage is stopped and reported
#   WHEELS=.whl            the baselines' wheels, from `make download-wheels`
#   SMOKE_TEST=1           runs without a GPU, and only collects the tests: see harness/device.py
set -uo pipefail
shopt -s nullglob
mkdir -p "${1:?the first argument must be an output directory}"
output_directory=$(realpath "$1")
shift
[ $# -gt 0 ] || set -- demo kernels headline
stages='demo|kernels|tests|headline|wide|shapes|sampling|lora|sweep|thresholds|sanitize'
for stage; do
  [[ $stage =~ ^($stages)$ ]] || { echo "no such stage: $stage" >&2 && exit 2; }
done
cd "$(dirname "$0")/.." || exit

site_directory=$(mktemp -d)
trap 'rm -rf "$site_directory"' EXIT
for wheel in "${WHEELS:-.whl}"/*.whl; do python3 -m zipfile -e "$wheel" "$site_directory"; done
# Unlike PYTHONPATH, addsitedir reads .pth files.
echo "import site; site.addsitedir('$site_directory')" >"$site_directory/sitecustomize.py"
export PYTHONPATH="$PWD/python:$PWD/kernels:$site_directory" PYTHONUNBUFFERED=1

pytest=(python3 -m pytest -q -p no:cacheprovider --tb=short)
if [ "${SMOKE_TEST:-}" = 1 ]; then
  export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES='' OMP_NUM_THREADS=1
  PYTHONPATH+=":$PWD/tests"
  tests=("${pytest[@]}" --collect-only)
  sanitizer=()
else
  python3 -c "import torch; print(torch.cuda.get_device_name())" || exit
  tests=("${pytest[@]}" --durations=10)
  sanitizer=(compute-sanitizer --error-exitcode 1)
fi

deadline=${TIMEOUT_SECONDS:-500} # compared with $SECONDS

# SIGINT, unlike SIGKILL, lets pytest report its failures.
run_until_deadline() {
  ((SECONDS < deadline)) || { echo "timed out" && return 124; }
  timeout --verbose --signal=INT --kill-after=10 $((deadline - SECONDS)) "$@"
}

# Moves the deadline to at most $1 seconds from now, so that a hang leaves time for the next stage.
shorten_deadline() { deadline=$((SECONDS + $1 < deadline ? SECONDS + $1 : deadline)); }

# Nearly all of the tests' time is kernel compilation, on one core per kernel. A worker exits after
# a CUDA error, and is replaced.
run_gpu_tests() {
  OMP_NUM_THREADS=1 run_until_deadline "${tests[@]}" -n logical --maxprocesses 16 --dist worksteal \
    -m gpu --max-worker-restart 100 --result-log="$output_directory/tests.ndjson" "$@"
}

run_script() { run_until_deadline python3 -m "bench.scripts.$1" "${@:2}"; }

# Restarts after a crash or a hang, without the baseline or the case that caused it.
run_benchmarks() {
  local log=$output_directory/$1.jsonl status
  ((SECONDS < deadline)) && rm -f "$log"
  (shorten_deadline 90 && OMP_NUM_THREADS=1 run_script precompile "$1")
  while true; do
    run_until_deadline "${pytest[@]}" bench/scripts --benchmark-quiet --stage="$1" --resume \
      --results="$log" -o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true
    status=$?
    ((SECONDS < deadline)) && tail -n 1 "$log" | grep -q '"kind": "Running"' || break
  done
  python3 -m bench.scripts.report "$output_directory" &&
    ! grep -qs '"kind": "Failure"' "$log" && return $status
}

run_stage() {
  case $1 in
  demo) shorten_deadline 90 && run_until_deadline python3 examples/demo.py ;;
  kernels) shorten_deadline 180 && run_gpu_tests tests/kernels ;;
  tests) run_gpu_tests tests --ignore tests/kernels ;;
  headline | wide | shapes | sampling) run_benchmarks "$1" ;;
  lora) run_script lm_heads --heads LoRA ;;
  sweep) run_script tuning_sweep ;;
  thresholds) run_script thresholds ;;
  sanitize) # without the caching allocator, an out-of-bounds access misses every allocation
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_until_deadline "${sanitizer[@]}" "${tests[@]}" \
      tests/kernels/test_gpu_plans.py -k "bfloat16 or options"
    ;;
  esac
}

exit_status=0
outcomes=()
for stage; do
  start=$SECONDS
  # The pipe runs the stage in a subshell, so its shortened deadline does not affect the next.
  run_stage "$stage" 2>&1 | tee "$output_directory/$stage.log"
  status=$?
  ((status == 0)) || exit_status=1
  outcomes+=("$stage: exit status $status after $((SECONDS - start)) s")
done
printf '%s\n' "${outcomes[@]}"
exit $exit_status
