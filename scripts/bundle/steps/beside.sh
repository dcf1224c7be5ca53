# How much transfers slow a model's matrix products. Arguments: the cases, if not all.
exec python3 benches/beside_model.py --sample sample.bf16 "$@"
