# Loaded models against the safetensors package and transformers. Those not in the Hugging Face cache are skipped.
HF_HUB_OFFLINE=1 exec python3 -m pytest -q -rs -p no:cacheprovider checkpoint/test_models.py -k cuda "$@"
