# Tests of the installed package, found through CMAKE_PREFIX_PATH as a user's project would.
cmake_minimum_required(VERSION 3.18)
project(kvferry_c_tests C CXX)
enable_testing()

find_package(kvferry 999 CONFIG QUIET)
if(kvferry_FOUND)
  message(FATAL_ERROR "the version file accepts a release that does not exist")
endif()
find_package(kvferry 0.1 CONFIG REQUIRED)
get_filename_component(prefix "${kvferry_DIR}/../../.." ABSOLUTE)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
# As a system header, ours would be excused from warnings.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

foreach(language c cpp)
  file(CONFIGURE OUTPUT header_alone.${language} CONTENT "#include <kvferry.h>\n#include <kvferry.h>\n")
endforeach()
add_library(header_alone OBJECT header_alone.c header_alone.cpp)
target_link_libraries(header_alone kvferry::kvferry)

function(add_program name source library)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE . "${prefix}/include")
  target_link_libraries(${name} ${library} dl pthread)
endfunction()

# The library prints nothing, and neither does a test that passes.
function(add_silent_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION . SKIP_RETURN_CODE 77 TIMEOUT 120)
endfunction()

# Each of these runs without a GPU, and with the argument "gpu" on one.
file(GLOB sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM sources unload.c)
list(TRANSFORM sources REPLACE "\\.c$" "" OUTPUT_VARIABLE names)
foreach(name IN LISTS names)
  add_program(${name} ${name}.c kvferry::kvferry)
  add_program(${name}_static ${name}.c kvferry::kvferry_static)
  foreach(program ${name} ${name}_static)
    add_silent_test(${program} ${program})
    add_silent_test(${program}_gpu ${program} gpu)
  endforeach()
endforeach()

include(zeros.cmake)
write_zeros_test("${prefix}/include/kvferry.h" "${PROJECT_BINARY_DIR}/zeros.c")
add_program(zeros "${PROJECT_BINARY_DIR}/zeros.c" kvferry::kvferry)
add_silent_test(zeros zeros)

add_program(unload unload.c "")
add_silent_test(unload unload $<TARGET_FILE:kvferry::kvferry>)

set(example "${PROJECT_SOURCE_DIR}/../examples/c/first.c")
add_program(example "${example}" kvferry::kvferry)
add_test(NAME example COMMAND example)
add_test(NAME package_pkg_config COMMAND "${PROJECT_SOURCE_DIR}/pkg_config.sh" "${prefix}" "${example}")
add_test(NAME package_binaries COMMAND "${PROJECT_SOURCE_DIR}/binaries.sh" "${prefix}")
