cmake_minimum_required(VERSION 3.21...4.0)
project(rowfeed LANGUAGES NONE)

option(ROWFEED_WERROR "Treat the compiler's warnings as errors" OFF)
option(ROWFEED_STRIP "Leave symbols out of the module. Profilers and debuggers need them" ${SKBUILD})
option(ROWFEED_CHECKS "Build the programs in tests/core, and not the module" OFF)

if(WIN32)
  message(FATAL_ERROR "rowfeed needs Linux or macOS. On Windows, install it inside WSL.")
endif()
set(compiler_advice
    "rowfeed needs a C++20 compiler: g++ 11, clang 14, or newer. Install one with `apt install g++`, "
    "`dnf install gcc-c++` or `xcode-select --install`, or set CXX to its path.")
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "No working C++ compiler was found. " ${compiler_advice})
endif()
enable_language(CXX)
if((CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
   OR (CMAKE_CXX_COMPILER_ID MATCHES Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is of version ${CMAKE_CXX_COMPILER_VERSION}. " ${compiler_advice})
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Everything but src/core/python, which alone knows Python.
file(GLOB core_sources CONFIGURE_DEPENDS src/core/*/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/core/python/[^/]*$")
add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC src/core)
target_link_libraries(core PUBLIC ${CMAKE_DL_LIBS})
# Fused multiply-adds would make results depend on the processor.
# Vectors never cross a function's edge, so their ABI is moot.
target_compile_options(core PUBLIC -ffp-contract=off -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers
                                   $<$<BOOL:${ROWFEED_WERROR}>:-Werror>)

if(ROWFEED_CHECKS)
  add_subdirectory(tests/core)
  return()
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "rowfeed needs Python's C headers. Install them with `apt install python3-dev` or "
                      "`dnf install python3-devel`.")
endif()
if(SKBUILD_STATE STREQUAL editable)
  # pip deletes the environment that it builds in, and later rebuilds need nanobind too.
  find_path(installed_nanobind nanobind/cmake/nanobind-config.cmake NO_CACHE)
  if(installed_nanobind)
    file(COPY "${installed_nanobind}/nanobind" DESTINATION .)
  endif()
  set(nanobind_DIR "${PROJECT_BINARY_DIR}/nanobind/cmake")
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB seam_sources CONFIGURE_DEPENDS src/core/python/*.cpp)
if(NOT ROWFEED_STRIP)
  set(symbols NOSTRIP)
endif()
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${symbols} ${seam_sources})
target_link_libraries(_core PRIVATE core)

if(SKBUILD_STATE STREQUAL editable)
  include(tools/editable.cmake)
else()
  install(TARGETS _core LIBRARY DESTINATION rowfeed)
endif()
