# The checkpoint loader on real models, and beside its peers.

TEST_TARGETS += test-checkpoint-models
BUNDLE_TARGETS += bundle-load

# safetensors and PyTorch come from the GPU machine. The wheels are for its Python.
LOAD_PEERS := fastsafetensors==0.5.0 runai-model-streamer==0.18.0 instanttensor==0.2.2
BUNDLE_PYTHON ?= 3.12

test-checkpoint-models: stage ## Compare loaded models with the safetensors package and transformers
	$(WITH_KVFERRY) scripts/with torch -- python -m pytest -q -rs tests/checkpoint/test_models.py \
		tests/checkpoint/test_saved_folders.py

bundle-load:
	install -D tests/checkpoint/test_models.py $(BUNDLE)/checkpoint/test_models.py
	scripts/with python -- python -m pip download --quiet --no-deps --only-binary=:all: --implementation cp \
		--python-version $(BUNDLE_PYTHON) --platform manylinux_2_28_$$(uname -m) --dest $(BUNDLE)/load-peers $(LOAD_PEERS)
