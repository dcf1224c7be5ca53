# The Rust tests. Arguments: a pattern of test programs, then the test harness's own.
status=0
for program in "$WORK"/tests/${1:-*}; do
    echo "-- ${program##*/}"
    "$program" --quiet "${@:2}" || status=1
done
exit $status
