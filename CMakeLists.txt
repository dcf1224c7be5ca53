# For add_subdirectory and FetchContent: cargo builds the library, and the targets are those of the
# installed package, kvferry::kvferry and kvferry::kvferry_static.
cmake_minimum_required(VERSION 3.18)

execute_process(COMMAND "${CMAKE_CURRENT_LIST_DIR}/scripts/version"
  OUTPUT_VARIABLE version OUTPUT_STRIP_TRAILING_WHITESPACE)
project(kvferry VERSION ${version} LANGUAGES C)

find_program(KVFERRY_CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)
set(KVFERRY_CARGO_PROFILE release CACHE STRING "Cargo's profile: release or dev")
set(KVFERRY_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")
option(KVFERRY_INSTALL "Install kvferry with the enclosing project" ON)

string(REGEX REPLACE "^dev$" debug profile_dir "${KVFERRY_CARGO_PROFILE}")
set(package "${PROJECT_BINARY_DIR}/package")

# Always run: cargo knows what is stale, and files that did not change keep their times.
add_custom_target(kvferry_build ALL
  COMMAND "${KVFERRY_CARGO}" build --locked --profile "${KVFERRY_CARGO_PROFILE}"
          --target-dir "${KVFERRY_CARGO_TARGET_DIR}"
  COMMAND "${PROJECT_SOURCE_DIR}/scripts/install"
          "${KVFERRY_CARGO_TARGET_DIR}/${profile_dir}" "${package}"
  BYPRODUCTS "${package}/lib/libkvferry.so.0" "${package}/lib/libkvferry.a"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

include(cmake/kvferry-targets.cmake)
_kvferry_import("${package}/lib" "${PROJECT_SOURCE_DIR}/include" GLOBAL)
add_dependencies(kvferry::kvferry kvferry_build)
add_dependencies(kvferry::kvferry_static kvferry_build)

if(KVFERRY_INSTALL)
  install(DIRECTORY "${package}/" DESTINATION . USE_SOURCE_PERMISSIONS)
endif()
