cmake_minimum_required(VERSION 3.21...4.0)
project(rowfeed LANGUAGES CXX)

option(ROWFEED_WERROR "Treat the compiler's warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Everything but src/core/python, which alone knows Python.
file(GLOB core_sources CONFIGURE_DEPENDS src/core/*/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/core/python/")
add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC src/core)
target_link_libraries(core PUBLIC ${CMAKE_DL_LIBS})
# Fused multiply-adds would make results depend on the processor. Vectors never cross a function's edge, so their ABI is moot.
target_compile_options(core PUBLIC -ffp-contract=off -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers
                                   $<$<BOOL:${ROWFEED_WERROR}>:-Werror>)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
file(GLOB seam_sources CONFIGURE_DEPENDS src/core/python/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOSTRIP ${seam_sources})
target_link_libraries(_core PRIVATE core)
install(TARGETS _core LIBRARY DESTINATION rowfeed)
