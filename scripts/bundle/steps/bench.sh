# The command's benchmarks, as JSON lines. Arguments: the cases, if not all.
(($#)) || exec kvferry bench --json --sample sample.bf16
status=0
for name; do
    kvferry bench --json --sample sample.bf16 --case "$name" || status=1
done
exit $status
