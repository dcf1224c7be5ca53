# SGLang, the driver's batch call, kvbm-kernels and PyTorch beside kvferry. Arguments: one_block, reference, by_layer, sweep, --max-blocks N.
mkdir -p "$WORK/peers"
cp lib/libcompare.so "$WORK/peers"
for peer in libkvbm_kernels.so libsglang_hicache.so; do
    gzip -dc "lib/$peer.gz" >"$WORK/peers/$peer"
done
python3 benches/compare/compare.py --libraries "$WORK/peers" --chart "$RESULTS/comparison.svg" "$@"
