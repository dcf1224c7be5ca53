# The GPU tests under compute-sanitizer. Arguments: its tools (a,b), test programs (a,b), the harness's own.
tools=${1:-memcheck,racecheck,initcheck} programs=${2:-transfers,packed,store,primitives,blockfile,checkpoint}
status=0
for tool in ${tools//,/ }; do
    settings=("KVFERRY_SANITIZER=$tool")
    case $tool in
    # It does not see what the driver's batch call writes.
    initcheck) settings+=(KVFERRY_NO_BATCH_COPY=1) ;;
    # It loses track of launches when several threads make them.
    racecheck) settings+=(RUST_TEST_THREADS=1) ;;
    esac
    for program in ${programs//,/ }; do
        echo "-- $tool $program"
        # The tests provoke driver errors on purpose, so those are not findings. `processes` uses no GPU.
        env "${settings[@]}" compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 10 \
            --report-api-errors no "$WORK/tests/$program" --skip processes:: "${@:3}" || status=1
    done
done
exit $status
