# How much transfers slow a model's matrix products. Arguments: by_layer_beside, short_runs_beside, beside_decode, packed_beside.
exec python3 benches/beside_model.py --sample sample.bf16 "$@"
