# The C++ example load_rank against PyTorch's slices. A model that is not in the Hugging Face cache is skipped.
export KVFERRY_LOAD_RANK=$PWD/checkpoint/load_rank HF_HUB_OFFLINE=1
exec python3 -m pytest -q -rs -p no:cacheprovider checkpoint/test_load_rank.py "$@"
