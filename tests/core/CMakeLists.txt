# The core's own checks, which need no Python while they run. The Makefile has a target for each way to build them.
option(ROWFEED_LIBFUZZER "Build fuzz_files, and not check_core" OFF)

find_package(Threads REQUIRED)
target_compile_definitions(core PUBLIC ROWFEED_SANITIZED)
target_precompile_headers(core PUBLIC <algorithm> <chrono> <functional> <map> <memory> <mutex> <optional> <vector>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

if(ROWFEED_LIBFUZZER)
  add_executable(fuzz_files fuzz_files.cpp column.cpp)
  target_link_libraries(fuzz_files PRIVATE core -fsanitize=fuzzer)
else()
  add_executable(check_core check_core.cpp check_threads.cpp fuzz_files.cpp column.cpp)
  target_link_libraries(check_core PRIVATE core Threads::Threads)
endif()
