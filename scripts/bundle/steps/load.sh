# The checkpoint benchmarks beside their peers, and the check of resident memory. Arguments: those of benches/load.py.
python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$WORK/load-peers" load-peers/*.whl
PYTHONPATH=$PYTHONPATH:$WORK/load-peers exec python3 benches/load.py "$@"
