include("${CMAKE_CURRENT_LIST_DIR}/kvferry-targets.cmake")

if(NOT TARGET kvferry::kvferry)
  # Resolving links first finds the right prefix where /lib points to /usr/lib.
  get_filename_component(_kvferry_dir "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_kvferry_dir "${_kvferry_dir}/../../.." ABSOLUTE)
  _kvferry_import("${_kvferry_dir}/lib" "${_kvferry_dir}/include")
  unset(_kvferry_dir)
endif()
