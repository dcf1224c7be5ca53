# The C tests, which print nothing unless they fail.
status=0
for program in c_tests/*; do
    output=$("$program" gpu 2>&1) && [[ -z $output ]] && verdict=passed || { verdict=FAILED status=1; }
    echo "$program: $verdict $output"
done
exit $status
