# The C++ and Go examples and tests, and the C++ examples again as this machine's CMake builds them.
status=0
for packed in native/*.gz; do
    program=$WORK/$(basename "$packed" .gz)
    gzip -dc "$packed" >"$program" && chmod +x "$program"
    echo "-- ${program##*/}"
    TMPDIR=$WORK timeout 20 "$program" || status=1
done

echo "-- examples/cpp, built here"
# Not every toolkit has a libcuda.so to link to.
driver=$(ldd "$WORK/cpp-server" | awk '$1 == "libcuda.so.1" { print $3 }')
{
    cmake -S examples/cpp -B "$WORK/cpp" -DCMAKE_PREFIX_PATH="$PWD" -DCUDA_cuda_driver_LIBRARY="$driver" &&
        cmake --build "$WORK/cpp" -j2
} >"$WORK/cpp.log" 2>&1 || { cat "$WORK/cpp.log"; exit 1; }
"$WORK/cpp/first"
timeout 20 "$WORK/cpp/server"
exit $status
