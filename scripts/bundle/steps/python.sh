# Tests the Python package with NumPy, PyTorch, CuPy and JAX, and measures its overhead
# Each group has a process of its own, so that a CUDA error in one cannot fail the others.
group() {
    local log=$WORK/python-$1.log
    shift
    timeout 50 python3 -m pytest -q -rs --tb=short -p no:cacheprovider "$@" >"$log" 2>&1 || echo "FAILED: $*" >>"$log"
}
# The machine's other pytest plugins take seconds to import.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
(
    cd python-tests
    for tests in test_*.py; do
        group "${tests%.py}" "$tests" &
    done
    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True group expandable_segments test_torch.py &
    wait
)
tail -v -n 60 "$WORK"/python-*.log
python3 benches/python_overhead.py
! grep -q '^FAILED: ' "$WORK"/python-*.log
