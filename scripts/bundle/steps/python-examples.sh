# Runs the Python examples on a transformers model
# One process runs them all, since importing transformers takes longer than they do.
cd examples/python
HF_HUB_OFFLINE=1 python3 - <<'PYTHON'
import runpy, sys, traceback

failed = []
for example in ("first", "real_model", "packed", "layer_by_layer", "load_into", "store_shards"):
    print(f"-- {example}")
    try:
        runpy.run_path(f"{example}.py")
    except Exception:
        traceback.print_exc()
        failed.append(example)
sys.exit(f"failed: {failed}" if failed else 0)
PYTHON
