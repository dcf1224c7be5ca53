# Defines kvferry::kvferry (shared) and kvferry::kvferry_static, for an installed package and for a
# source tree alike. Further arguments go to add_library.
function(_kvferry_import lib_dir include_dir)
  add_library(kvferry::kvferry SHARED IMPORTED ${ARGN})
  set_target_properties(kvferry::kvferry PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libkvferry.so.0"
    IMPORTED_SONAME libkvferry.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")

  add_library(kvferry::kvferry_static STATIC IMPORTED ${ARGN})
  set_target_properties(kvferry::kvferry_static PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libkvferry.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}"
    INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m")
endfunction()
