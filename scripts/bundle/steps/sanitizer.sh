# The GPU tests under compute-sanitizer. Arguments: its tools (a,b), a test program, the harness's own.
tools=${1:-memcheck,racecheck,initcheck}
status=0
for tool in ${tools//,/ }; do
    echo "-- $tool"
    # The tests provoke driver errors on purpose, so those are not findings.
    KVFERRY_SANITIZER=$tool compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 10 \
        --report-api-errors no "$WORK/tests/${2:-transfers}" --quiet "${@:3}" || status=1
done
exit $status
