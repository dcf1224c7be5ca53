cmake_minimum_required(VERSION 3.18)
project(kvferry_examples CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(kvferry REQUIRED)

add_executable(first first.cpp)
target_link_libraries(first kvferry::kvferry)

add_executable(prefix_cache prefix_cache.cpp)
target_link_libraries(prefix_cache kvferry::kvferry)

add_executable(load_rank load_rank.cpp)
target_link_libraries(load_rank kvferry::kvferry)

# Only the example's own engine needs the toolkit.
find_package(CUDAToolkit)
if(TARGET CUDA::cuda_driver)
  find_package(Threads REQUIRED)
  add_executable(server server.cpp)
  target_link_libraries(server kvferry::kvferry CUDA::cuda_driver Threads::Threads)
endif()
