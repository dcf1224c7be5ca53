# kvbm-kernels and PyTorch beside kvferry. Arguments: one_block, reference, sweep, --max-blocks N.
python3 benches/compare/compare.py --libraries lib --chart "$RESULTS/comparison.svg" "$@"
