# SGLang, the driver's batch call, kvbm-kernels and PyTorch beside kvferry. Arguments: words of the cases' names (one_block, peers, by_layer, sweep, offload_mla), --max-blocks N.
mkdir -p "$WORK/peers"
cp lib/libcompare.so "$WORK/peers"
for peer in libkvbm_kernels.so libsglang_hicache.so; do
    gzip -dc "lib/$peer.gz" >"$WORK/peers/$peer"
done
# Drawing takes longer than a few cases do, so only a whole sweep is drawn.
if (($# == 0)) || [[ " $* " == *" sweep "* ]]; then
    set -- --chart "$RESULTS/comparison.svg" "$@"
fi
python3 benches/compare/compare.py --libraries "$WORK/peers" "$@"
